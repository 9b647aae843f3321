// Needs dom.js and tensor_shared.js.

// Finite values run from blue through near-white to orange, which leaves these three to stand out.
const NEGATIVE = [33, 102, 172];
const ZERO = [244, 244, 244];
const POSITIVE = [217, 115, 13];
const MARKS = { NaN: [230, 0, 180], "+inf": [20, 20, 20], "−inf": [0, 160, 70] };
const RINGS_UP_TO = 60; // a few marked cells are easy to miss, so they also get a ring
const MAP = { width: 384, height: 208, largestCell: 36, thinnest: 28 };

const rgb = (colour) => `rgb(${colour.join(",")})`;

function colourOf(value, scale) {
  if (!Number.isFinite(value)) return MARKS[formatValue(value)];
  const share = scale ? Math.abs(value) / scale : 0;
  return (value < 0 ? NEGATIVE : POSITIVE).map((end, at) => ZERO[at] + (end - ZERO[at]) * share);
}

function statistics(about) {
  const cell = ({ name, text, alarm }) =>
    h(alarm ? "div.gd-alarm" : "div", {}, h("span.gd-muted", {}, name), h("b", {}, text));
  return h("div.gd-statistics", {}, about.statistics.map(cell));
}

function histogram({ counts, low, high, sampled }) {
  const tallest = Math.log1p(Math.max(...counts, 1));
  const edge = (at) => formatValue(low + (high / counts.length - low / counts.length) * at);
  const bar = (count, at) =>
    h("i", {
      style: `height: ${(100 * Math.log1p(count)) / tallest}%`,
      title: `${edge(at)} to ${edge(at + 1)}: ${formatCount(count)}`,
    });
  const of = sampled ? `a sample of ${formatCount(sampled)}` : "the finite values";
  return h(
    "figure.gd-histogram",
    {},
    h("div.gd-bars", { role: "img", "aria-label": "Histogram" }, counts.map(bar)),
    h("div.gd-ends", {}, h("span", {}, formatValue(low)), h("span", {}, formatValue(high))),
    h("figcaption.gd-muted", {}, `Histogram of ${of}, log counts`),
  );
}

function heatMap(heat, current, onCell) {
  const { buffer, byteOffset, byteLength } = heat.cells;
  const cells = new Float64Array(buffer.slice(byteOffset, byteOffset + byteLength));
  const [rows, columns] = heat.grid;
  const scale = cells.reduce((most, v) => (Number.isFinite(v) ? Math.max(most, Math.abs(v)) : most), 0);
  const canvas = h("canvas", { width: columns, height: rows, "aria-label": "Heat map" });
  const image = new ImageData(columns, rows);
  cells.forEach((value, at) => image.data.set([...colourOf(value, scale), 255], 4 * at));
  canvas.getContext("2d").putImageData(image, 0, 0);

  const place = (element, row, column) => {
    element.style.left = `${(100 * (column + 0.5)) / columns}%`;
    element.style.top = `${(100 * (row + 0.5)) / rows}%`;
    return element;
  };
  const marked = [...cells.keys()].filter((at) => !Number.isFinite(cells[at]));
  const ring = (at) => {
    const element = h("i.gd-ring", { style: `color: ${rgb(colourOf(cells[at]))}` });
    const cell = [Math.floor(at / columns), at % columns];
    // The cell inside a ring can be smaller than the pointer can hit.
    element.addEventListener("click", () => onCell(cell));
    return place(element, ...cell);
  };
  const side = (count, most) => clamp(count * MAP.largestCell, MAP.thinnest, most);
  const [width, height] = [side(columns, MAP.width), side(rows, MAP.height)];
  const small = Math.min(width / columns, height / rows) < 8;
  const cursor = h("i.gd-heat-cursor");
  const rings = small && marked.length <= RINGS_UP_TO ? marked.map(ring) : [];
  const style = `width: ${width}px; height: ${height}px`;
  const frame = h("div.gd-heat", { style }, canvas, rings, cursor);

  const merged = heat.cell[0] * heat.cell[1] > 1;
  const hint = merged ? `A cell is the largest of ${heat.cell.join(" × ")} values. ` : "";
  const readout = h("figcaption.gd-muted");
  const explain = () => (readout.textContent = `${hint}Click to see values.`);
  const cellAt = (event) => {
    const box = canvas.getBoundingClientRect();
    const along = (offset, count) => clamp(Math.floor(offset * count), 0, count - 1);
    const down = (event.clientY - box.top) / box.height;
    return [along(down, rows), along((event.clientX - box.left) / box.width, columns)];
  };
  canvas.addEventListener("click", (event) => onCell(cellAt(event)));
  canvas.addEventListener("pointerleave", explain);
  canvas.addEventListener("pointermove", (event) => {
    const cell = cellAt(event);
    const span = (at, axis) => {
      const [start, length] = [at * heat.cell[axis], heat.cell[axis]];
      return length > 1 ? `${start}:${Math.min(start + length, heat.size[axis])}` : start;
    };
    const value = formatValue(cells[cell[0] * columns + cell[1]]);
    const { index, row_axis, column_axis } = current();
    const spans = { [row_axis]: span(cell[0], 0), [column_axis]: span(cell[1], 1) };
    readout.textContent = `[${index.map((at, axis) => spans[axis] ?? at).join(", ")}] ${value}`;
  });
  explain();

  const stops = [NEGATIVE, ZERO, POSITIVE].map(rgb).join(",");
  const ramp = h("i.gd-ramp", { style: `background: linear-gradient(90deg,${stops})` });
  const present = new Set(marked.map((at) => formatValue(cells[at])));
  const key = (name) => h("span", {}, h("i", { style: `background: ${rgb(MARKS[name])}` }), name);
  const keys = Object.keys(MARKS).filter((name) => present.has(name)).map(key);
  const legend = h("div.gd-heat-key", {}, formatValue(-scale), ramp, formatValue(scale), keys);
  return {
    element: h("figure.gd-heat-map", {}, frame, legend, readout),
    pointAt: (point) => place(cursor, ...point.map((at, axis) => Math.floor(at / heat.cell[axis]))),
  };
}

// Made once per tensor, so that a control keeps the keyboard while the kernel answers it.
function pickers(shape, current, onPlane) {
  const axisPicker = (name, own, other) => {
    const options = shape.map((length, axis) => h("option", { value: axis }, `${axis} (${length})`));
    const onchange = () => {
      const axis = Number(select.value);
      onPlane({ [own]: axis, ...(axis === current()[other] && { [other]: current()[own] }) });
    };
    const select = h("select.gd-select", { "aria-label": name, onchange }, options);
    return { select, own, element: h("label", {}, name, select) };
  };
  const axes = shape.length < 2 ? [] : [
    axisPicker("Row axis", "row_axis", "column_axis"),
    axisPicker("Column axis", "column_axis", "row_axis"),
  ];
  // As in Python, -1 is the last. The boxes show at once which element that is.
  const within = (input, axis) => (clamp(Math.trunc(input.value) || 0, -shape[axis], shape[axis] - 1) + shape[axis]) % shape[axis];
  const onchange = () => onPlane({ index: inputs.map((input, axis) => (input.value = within(input, axis))) });
  const inputs = shape.map((length, axis) =>
    h("input.gd-search", {
      type: "number", min: -length, max: length - 1, onchange,
      onkeydown: (event) => event.key === "Enter" && onchange(), // JupyterLab cancels its default
      style: `width: ${String(length).length + 6}ch`,
      "aria-label": `Index on axis ${axis}`,
    }),
  );
  const index = inputs.length > 0 && h("span", {}, shape.length > 2 ? "Slice through" : "Index", inputs);
  const value = h("b.gd-code", { "aria-label": "Picked value" });
  const labels = h("span.gd-code", { "aria-label": "Labels" });
  return {
    element: h("div.gd-tensor-bar", OWNS_KEYS, axes.map((axis) => axis.element), index, value, labels),
    show(cursor) {
      value.textContent = `= ${cursor.value}`;
      labels.textContent = cursor.labels && `at ${cursor.labels}`;
      for (const { select, own } of axes) select.value = cursor[own];
      inputs.forEach((input, axis) => (input.value = cursor.index[axis]));
    },
  };
}

function valuesTable(cursor) {
  // pandas made this table, and escaped its labels.
  const table = new DOMParser().parseFromString(cursor.window, "text/html").querySelector("table");
  for (const cell of table.querySelectorAll("td")) {
    cell.classList.toggle("gd-alarm", /nan|inf/i.test(cell.textContent));
  }
  const [row, column] = cursor.in_window;
  table.tBodies[0].rows[row].cells[column + 1].classList.add("gd-picked");
  return table;
}

export default {
  render({ model, el }) {
    el.classList.add("gd", "gd-tensor-view");
    const send = (message) => model.send({ label: model.get("about").label, ...message });
    const onPlane = (change) => {
      const { row_axis, column_axis, index } = model.get("cursor");
      send({ row_axis, column_axis, index, ...change });
    };
    const [mapSlot, valuesSlot] = [h("div"), h("div.gd-window")];
    const shown = {};

    const draw = () => {
      const [about, heat, cursor] = ["about", "heat", "cursor"].map((name) => model.get(name));
      if (!about.title) return;
      if (shown.about !== about) {
        shown.pickers = pickers(about.shape, () => model.get("cursor"), onPlane);
        const pictures = h("div.gd-pictures", {}, mapSlot, valuesSlot);
        fill(
          el,
          h("div.gd-tensor-bar", {}, h("b", {}, about.title), h("span.gd-muted", {}, about.facts)),
          about.beside.length > 0 && h("div.gd-tensor-bar", {}, h("span.gd-muted", {}, "In the same call:"),
            about.beside.map(([beside, name]) => h("button.gd-button", { onclick: () => send({ beside }) }, name))),
          about.source && h("div.gd-code", {}, about.source),
          h("div.gd-pictures", {}, statistics(about), about.histogram && histogram(about.histogram)),
          about.absence ? h("div.gd-muted", {}, about.absence) : [shown.pickers.element, pictures],
        );
      }
      if (!about.absence) {
        if (shown.heat !== heat) {
          shown.map = heatMap(heat, () => model.get("cursor"), (cell) => send({ cell }));
          fill(mapSlot, shown.map.element);
        }
        shown.map.pointAt(cursor.point);
        shown.pickers.show(cursor);
        fill(valuesSlot, valuesTable(cursor));
      }
      Object.assign(shown, { about, heat });
    };
    for (const name of ["about", "heat", "cursor"]) model.on(`change:${name}`, draw);
    draw();
  },
};

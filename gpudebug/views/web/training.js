// The Training tab: the loss, a heat map of layers by steps, and one layer's curves.
// Needs training_paint.js. All of it works without the kernel, which only sharpens a zoom.

const KIND_TITLES = { output: "Outputs", gradient: "Gradients", weight: "Weights" };
const GRID_TYPES = { values: Float32Array, skipped: Uint8Array };
const MAX_LINES = LINE_COLOURS.length;

// `memory` outlives the element, and holds what the reader chose: kind, absolute, rank, filter,
// picked (a series' name and kind) and range (steps, or "close").
function createTraining({ memory = {}, send = () => {}, signal } = {}) {
  let scene, grids, rows;
  let hover; // shows the tooltip again, for what is under the pointer after a change
  const axes = new Map(); // by canvas, as last painted, each with its grid
  const choose = (choice) => (Object.assign(memory, choice), schedule());
  const button = (text, title, choice) => h("button.gd-button", { title, onclick: () => choose(choice) }, text);
  const kinds = Object.entries(KIND_TITLES).map(([kind, title]) => [kind, button(title, null, { kind })]);
  const scales = [button("Change", "Each row against its usual size", { absolute: false }), button("Size", "All rows on one scale", { absolute: true })];
  const spans = [button("Whole run", null, { range: null }), button("", null, { range: "close" })];
  const ranks = h("select.gd-select", { "aria-label": "Rank", onchange: () => choose({ rank: ranks.value }) });
  const filter = h("input.gd-search", { type: "search", placeholder: "Filter layers", value: memory.filter, oninput: () => choose({ filter: filter.value }) });
  const group = (...buttons) => h("span.gd-group", {}, buttons);
  const [status, legend, heading, tip, brush] = ["span.gd-status", "div.gd-key", "div.gd-layer", "div.gd-tip", "div.gd-brush"].map((spec) => h(spec));
  const [loss, heat] = ["loss", "heat"].map((name) => canvasFor(name, () => (name === "loss" ? indicesOf("loss") : null)));
  const charts = Object.keys(KIND_TITLES).map((kind) => {
    const [canvas, key] = [canvasFor(kind, () => linesOf(kind)), h("div.gd-lines-key")];
    return { kind, canvas, key, element: h("div", {}, key, canvas) };
  });
  const element = h("div.gd-training", { "data-lm-suppress-shortcuts": "true" },
    h("div.gd-bar", {}, group(kinds.map(([, each]) => each)), group(scales), group(spans), ranks, filter, status),
    loss, heat, legend, heading, h("div.gd-curves", {}, charts.map((chart) => chart.element)), brush, tip);
  const schedule = oncePerFrame(() => scene && element.clientWidth && draw());
  const readTheme = followTheme(element, schedule, signal);
  tip.hidden = brush.hidden = true;
  Object.assign(heat, { tabIndex: 0, onkeydown: moveByKey });

  const indicesOf = (kind) => [...scene.kinds.keys()].filter((index) => scene.kinds[index] === kind);
  const titleOf = (index) => scene.names[index] || "(the model)";
  const layerOf = (index) => (scene.kinds[index] === "output" ? scene.names[index] : scene.names[index].replace(/\.?[^.]*$/, ""));
  const shownKind = () => (scene.kinds.includes(memory.kind) ? memory.kind : scene.kind);

  // Until the reader picks a series, it is the one that a mark names.
  function pickedIndex() {
    const named = (name, kind) => scene.names.findIndex((each, index) => each === name && scene.kinds[index] !== "loss" && (kind ?? scene.kinds[index]) === scene.kinds[index]);
    const found = memory.picked ? [named(...memory.picked)] : scene.marks.flatMap(({ name }) => (name ? [named(name, scene.kind), named(name)] : []));
    return found.find((index) => index >= 0);
  }

  function linesOf(kind) {
    const picked = pickedIndex();
    const all = picked === undefined ? [] : indicesOf(kind).filter((index) => layerOf(index) === layerOf(picked));
    const from = Math.max(all.findIndex((index) => scene.names[index] === scene.names[picked]) - MAX_LINES + 1, 0);
    return all.slice(from, from + MAX_LINES);
  }

  function draw() {
    const range = (memory.range === "close" ? scene.close_up : memory.range) ?? scene.extent;
    const covers = ({ layers: grid }) => grid.start <= range[0] && grid.start + grid.width * grid.skipped.length >= range[1];
    const choices = grids[memory.rank] ?? grids.all;
    const [finest = choices.whole] = Object.values(choices).filter(covers).sort((a, b) => a.layers.width - b.layers.width);
    const grid = finest.layers;
    const frame = { grid, range, marks: scene.marks, theme: readTheme() };
    const [kind, picked, words] = [shownKind(), pickedIndex(), (memory.filter ?? "").trim().toLowerCase()];
    rows = indicesOf(kind).filter((index) => titleOf(index).toLowerCase().includes(words))
      .map((index) => ({ index, title: titleOf(index), picked: picked !== undefined && layerOf(index) === layerOf(picked) }));
    const scale = heatScale(grid, indicesOf(kind), scene.usual, !memory.absolute);
    axes.set(heat, paintHeat(heat, frame, rows, scale));
    axes.set(loss, paintCurves(loss, { ...frame, grid: finest.loss }, indicesOf("loss").slice(0, MAX_LINES), { height: 130, left: axes.get(heat).left, isLoss: true }));
    label(loss.getContext("2d"), frame.theme, indicesOf("loss").length ? "Loss" : "No loss was seen", axes.get(heat).left - 60, 66, "right", frame.theme.fg);
    const span = `steps ${formatCount(range[0])} to ${formatCount(range[1] - 1)}`;
    const marked = scene.marks.map((mark) => `; ${mark.label}`).join("");
    loss.setAttribute("aria-label", `Loss, ${span}${marked}`);
    heat.setAttribute("aria-label", `${KIND_TITLES[kind]}, ${formatCount(rows.length, "row")}, ${span}, ${formatCount(grid.width, "step")} a column${marked}`);
    drawControls(grid, kind, scale);
    drawLayer(frame, picked);
    hover?.();
  }

  function drawControls(grid, kind, scale) {
    const press = (each, pressed) => each.setAttribute("aria-pressed", pressed);
    for (const [its, each] of kinds) press(Object.assign(each, { disabled: !scene.kinds.includes(its) }), its === kind);
    scales.forEach((each, place) => press(each, Boolean(memory.absolute) === Boolean(place)));
    press(spans[0], !memory.range);
    press(spans[1], memory.range === "close");
    spans[1].textContent = scene.marks.length ? `Near step ${formatCount(scene.marks[0].step)}` : "Latest steps";
    spans[1].hidden = !scene.close_up;
    spans[0].parentNode.hidden = !scene.close_up && !memory.range;
    fill(status, formatCount(scene.extent[1], "step"), scene.running && h("span.gd-live", {}, "live"));
    const ramp = `background:linear-gradient(to right, ${SMALLER}, var(--gd-surface), ${LARGER})`;
    fill(legend,
      h("span", {}, memory.absolute ? "RMS" : "RMS against the row's usual"),
      h("span", {}, scale.ends[0], h("i.gd-ramp", { style: ramp }), scale.ends[1]),
      h("span", {}, h("i", { style: "background:var(--gd-error)" }), "NaN or inf"),
      grid.skipped.some(Boolean) && h("span", {}, h("i.gd-tick"), "step skipped"),
      grid.width > 1 && h("span", {}, `A column has the highest of ${formatCount(grid.width, "step")}; drag to zoom`));
    legend.style.marginLeft = `${axes.get(heat).left}px`;
  }

  function drawLayer(frame, picked) {
    const hint = rows.length ? "Click a row for that layer's curves." : memory.filter ? "No layer has that name." : "";
    fill(heading, picked === undefined || !rows.length ? h("span.gd-muted", {}, hint) : ["Layer ", h("b.gd-code", {}, layerOf(picked) || "(the model)")]);
    for (const chart of charts) chart.element.hidden = !rows.length || !linesOf(chart.kind).length;
    for (const { kind, canvas, key } of charts.filter((chart) => !chart.element.hidden)) {
      const lines = linesOf(kind);
      const entry = (index, place) => h("span", {}, h("i", { style: `background:${LINE_COLOURS[place]}` }), scene.names[index].split(".").at(-1));
      fill(key, `${KIND_TITLES[kind]} (RMS)`, kind !== "output" && lines.map(entry));
      canvas.setAttribute("aria-label", `Curves of ${KIND_TITLES[kind].toLowerCase()}: ${lines.map(titleOf).join(", ")}`);
      axes.set(canvas, paintCurves(canvas, frame, lines, { height: 130, left: 52 }));
    }
  }

  // `lines` gives the series of a chart of curves, and null for the heat map.
  function canvasFor(name, lines) {
    let pressed;
    const under = (event) => {
      const { left, top } = canvas.getBoundingClientRect();
      const [axis, x] = [axes.get(canvas), event.clientX - left];
      const step = axis.stepAt(x);
      const column = columnAt(axis.grid, step);
      return { x, step, column, grid: axis.grid, row: axis.rowAt?.(event.clientY - top, column) };
    };
    const isDrag = (at) => pressed && Math.abs(at.x - pressed.x) > 4;
    const canvas = h(`canvas.gd-${name}`, {
      role: "img",
      onpointerdown(event) {
        if (event.button || !axes.has(canvas)) return;
        pressed = under(event);
        canvas.setPointerCapture(event.pointerId);
      },
      onpointermove(event) {
        if (!axes.has(canvas)) return;
        const at = under(event);
        brush.hidden = !isDrag(at);
        if (isDrag(at)) brush.style.cssText = `left:${canvas.offsetLeft + Math.min(at.x, pressed.x)}px;width:${Math.abs(at.x - pressed.x)}px;top:${canvas.offsetTop}px;height:${canvas.clientHeight}px`;
        hover = () => {
          const now = under(event);
          showTip(event, now, lines() ?? (now.row ? [now.row.index] : []));
        };
        hover();
      },
      onpointerup(event) {
        if (!pressed) return;
        const at = under(event);
        if (isDrag(at)) {
          choose({ range: [Math.min(at.step, pressed.step), Math.max(at.step, pressed.step) + 1] });
          send({ zoom: memory.range });
        } else {
          if (at.row) pick(at.row.index);
          send({ step: at.step });
        }
        [pressed, brush.hidden] = [null, true];
      },
      onpointercancel: () => ([pressed, brush.hidden] = [null, true]),
      onpointerleave: () => ([hover, tip.hidden] = [null, true]),
      ondblclick: () => choose({ range: null }),
    });
    return canvas;
  }

  const pick = (index) => choose({ picked: [scene.names[index], scene.kinds[index]] });

  function moveByKey(event) {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!move || !rows.length) return;
    event.preventDefault();
    const from = move > 0 ? rows.findLastIndex((row) => row.picked) : rows.findIndex((row) => row.picked);
    pick(rows[clamp(from + move, 0, rows.length - 1)].index);
  }

  function showTip(event, { grid, column }, indices) {
    tip.hidden = !indices.length || !(column in grid.skipped);
    if (tip.hidden) return;
    const first = Math.max(grid.start + column * grid.width, scene.extent[0]);
    const last = Math.min(grid.start + (column + 1) * grid.width, scene.extent[1]) - 1;
    const valueOf = (index) => {
      const [value, usual] = [seriesOf(grid, index)[column], scene.kinds[index] !== "loss" && scene.usual[index]];
      return formatValue(value) + (usual && Number.isFinite(value) ? ` (×${formatValue(+(value / usual).toPrecision(2))})` : "");
    };
    fill(tip,
      h("b", {}, first === last ? `Step ${formatCount(first)}` : `The highest in steps ${formatCount(first)} to ${formatCount(last)}`),
      indices.slice(0, MAX_LINES).map((index) => h("div", {}, `${titleOf(index)}: ${valueOf(index)}`)),
      grid.skipped[column] > 0 && h("div.gd-muted", {}, first === last ? "This step made no update." : "Some of them made no update."),
      scene.marks.filter(({ step }) => step >= first && step <= last).map((mark) => h("div", { style: `color:var(--gd-${mark.tone})` }, mark.text)));
    const box = element.getBoundingClientRect();
    const x = event.clientX - box.left;
    tip.style.left = `${Math.max(x + tip.offsetWidth + 20 > box.width ? x - tip.offsetWidth - 14 : x + 14, 0)}px`;
    tip.style.top = `${Math.min(event.clientY - box.top + 14, box.height - tip.offsetHeight)}px`;
  }

  return {
    element,
    show(next) {
      const mapped = (object, change) => Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));
      scene = next;
      grids = mapped(next.grids, (choices) => mapped(choices, (pair) => mapped(pair, (grid) => unpack(grid, GRID_TYPES))));
      const choices = Object.keys(grids).filter((name) => name !== "all");
      if (ranks.length !== choices.length + 1) fill(ranks, h("option", { value: "all" }, "Highest of all ranks"), choices.map((value) => h("option", { value }, `Rank ${value}`)));
      Object.assign(ranks, { hidden: !choices.length, value: memory.rank ?? "all" });
      schedule();
    },
  };
}

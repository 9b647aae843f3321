// Needs dom.js and tensor_shared.js.

const HEIGHT = 132;
const MARGIN = { left: 52, right: 10, top: 18, bottom: 18 };
const LIMIT_WITHIN_DECADES = 3; // a dtype's limit is drawn once values come this near it

function decades(plot) {
  const logs = [...plot.high, ...plot.low].filter((value) => value > 0).map(Math.log10);
  if (!logs.length) logs.push(0);
  const limits = Object.entries(plot.limits).filter(
    ([, limit]) => Math.log10(limit) - Math.max(...logs) < LIMIT_WITHIN_DECADES,
  );
  logs.push(...limits.map(([, limit]) => Math.log10(limit)));
  const low = Math.floor(Math.min(...logs));
  return { low, high: Math.max(Math.ceil(Math.max(...logs)), low + 1), limits };
}

function drawPlot(plot, selected, width, x) {
  const { low, high, limits } = decades(plot);
  const [right, floor] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const yOfLog = (log) => floor - ((log - low) / (high - low)) * (floor - MARGIN.top);
  const y = (value) => (value > 0 ? yOfLog(Math.log10(value)) : floor);
  const rule = (at, kind) => svg("line", { x1: MARGIN.left, x2: right, y1: at, y2: at, class: kind });
  const text = (left, top, anchor, content, kind = "") =>
    svg("text", { x: left, y: top, "text-anchor": anchor, class: kind }, content);

  const parts = [];
  for (let log = low; log <= high; log += Math.ceil((high - low) / 4)) {
    const label = Math.abs(log) < 4 ? formatValue(10 ** log) : `1e${log}`;
    parts.push(rule(yOfLog(log), "gd-decade"), text(MARGIN.left - 6, yOfLog(log) + 4, "end", label));
  }
  for (const [dtype, limit] of limits) {
    const label = `${dtype} overflows at ${formatValue(limit)}`;
    parts.push(rule(y(limit), "gd-limit"), text(MARGIN.left + 4, y(limit) + 12, "start", label));
  }
  const marked = plot.last.findIndex((last) => last >= selected);
  if (selected !== null && marked >= 0) {
    parts.push(svg("line", { x1: x(marked), x2: x(marked), y1: 2, y2: floor, class: "gd-chosen" }));
  }
  const known = plot.high.map((_, at) => at).filter((at) => plot.high[at] >= 0);
  const trail = (values, order) => order.map((at) => `${x(at)},${y(values[at])}`).join(" ");
  const outline = `${trail(plot.high, known)} ${trail(plot.low, [...known].reverse())}`;
  parts.push(svg("polygon", { points: outline, class: "gd-band" }));
  parts.push(svg("polyline", { points: trail(plot.high, known), class: "gd-trail" }));
  if (plot.high.length <= 120) {
    parts.push(...known.map((at) => svg("circle", { cx: x(at), cy: y(plot.high[at]), r: 2.2 })));
  }
  plot.nonfinite.forEach((nonfinite, at) => {
    if (nonfinite) parts.push(svg("path", { d: `M${x(at) - 4} 4h8l-4 8z`, class: "gd-nonfinite" }));
  });
  if (plot.count) {
    parts.push(text(MARGIN.left, HEIGHT - 3, "start", `#${plot.first[0]}`));
    parts.push(text(right, HEIGHT - 3, "end", `#${plot.last.at(-1)}`));
  }
  return parts;
}

export default {
  render({ model, el }) {
    const picture = svg("svg", { height: HEIGHT, role: "img", "aria-label": "Magnitude plot" });
    const brush = svg("rect", { y: 0, height: HEIGHT - MARGIN.bottom, class: "gd-zoom-range" });
    const readout = h("span.gd-muted");
    const reset = h("button.gd-button", { onclick: () => model.send({ zoom: null }) }, "Show all");
    const heading = h("div.gd-tensor-bar", {}, h("b", {}, "Largest magnitude"), readout, reset);
    el.classList.add("gd", "gd-magnitudes");
    el.append(heading, picture);

    const plot = () => model.get("plot");
    const pitch = () => (el.clientWidth - MARGIN.left - MARGIN.right) / (plot().high.length || 1);
    const x = (at) => MARGIN.left + (at + 0.5) * pitch();
    const pointAt = (event) => {
      const left = event.clientX - picture.getBoundingClientRect().left - MARGIN.left;
      return clamp(Math.floor(left / pitch()), 0, plot().high.length - 1);
    };
    const explain = () => {
      const marks = plot().nonfinite.includes(true) ? "; ▼ has NaN or inf" : "";
      const tensors = formatCount(plot().count, "tensor");
      readout.textContent = `of ${tensors} in call order${marks}. Click to choose, drag to zoom.`;
    };
    const draw = () => {
      picture.replaceChildren(...drawPlot(plot(), model.get("selected"), el.clientWidth, x));
      reset.hidden = !plot().zoomed;
      explain();
    };

    let pressed = null;
    picture.addEventListener("pointerdown", (event) => {
      if (event.button !== 0 || !plot().count) return;
      pressed = { at: pointAt(event), left: event.clientX };
      picture.setPointerCapture(event.pointerId);
    });
    picture.addEventListener("pointermove", (event) => {
      if (!plot().count) return;
      const at = pointAt(event);
      const { label, titles, high, nonfinite } = plot();
      const value = nonfinite[at] ? "has NaN or inf" : high[at] < 0 ? "" : formatValue(high[at]);
      readout.textContent = `#${label[at]} ${titles[at]}: ${value || "no statistics"}`;
      if (!pressed) return;
      brush.setAttribute("x", x(Math.min(at, pressed.at)));
      brush.setAttribute("width", Math.abs(at - pressed.at) * pitch());
      picture.append(brush);
    });
    picture.addEventListener("pointerup", (event) => {
      if (!pressed) return;
      const at = pointAt(event);
      if (at !== pressed.at && Math.abs(event.clientX - pressed.left) > 5) {
        const { first, last } = plot();
        model.send({ zoom: [first[Math.min(at, pressed.at)], last[Math.max(at, pressed.at)]] });
      } else {
        model.set("selected", plot().label[at]);
        model.save_changes();
      }
      pressed = null;
      brush.remove();
    });
    picture.addEventListener("pointerleave", explain);
    model.on("change:plot", draw);
    model.on("change:selected", draw);
    const resizes = new ResizeObserver(draw);
    resizes.observe(el);
    return () => resizes.disconnect();
  },
};

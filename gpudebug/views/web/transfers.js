// The lanes of copies and waits, under the chart. Needs units.js, canvas.js and frames.js.

const LANE_HEIGHT = 15;
const SPAN_TYPES = {
  lane: Uint8Array, x0: Float64Array, x1: Float64Array, line_id: Int32Array,
  count: Float64Array, nbytes: Float32Array, wait_ns: Float32Array,
};

function spansInRange(frame, [x0, x1]) {
  if (!frame.transfers) return [];
  const spans = (frame.spans ??= unpack(frame.transfers, SPAN_TYPES));
  return [...spans.lane.keys()]
    .filter((i) => spans.x1[i] >= x0 && spans.x0[i] <= x1)
    .map((i) => Object.fromEntries(Object.keys(SPAN_TYPES).map((name) => [name, spans[name][i]])));
}

function spanPixels({ px, left, right }, span) {
  const from = clamp(px(span.x0), left, right - 2);
  return [from, clamp(px(span.x1), from + 2, right)];
}

// The more of its time a span was blocked, the stronger its colour.
function paintTransfers(context, layout, { theme }) {
  const { scene, spans, lanesTop, left, right } = layout;
  const pixelNs = (layout.range[1] - layout.range[0]) / layout.columns;
  scene.transfers.lanes.forEach(({ title, colour }, lane) => {
    const [top, base] = [lanesTop + lane * LANE_HEIGHT, lanesTop + (lane + 1) * LANE_HEIGHT - 3];
    context.paint(theme.fg, 0.05, () => context.box(left, top, right, base));
    label(context, theme, title, left - 7, (top + base) / 2, "right", theme.muted);
    const blocked = new Float64Array(layout.columns).fill(NaN);
    for (const span of spans.filter((span) => span.lane === lane)) {
      const [from, to] = spanPixels(layout, span).map((x) => Math.round(x - left));
      const share = scene.settings.axis === "time" ? span.wait_ns / ((to - from) * pixelNs) : 1;
      for (let p = from; p < to; p++) blocked[p] = (blocked[p] || 0) + share;
    }
    blocked.forEach((share, p) => {
      if (share >= 0) context.paint(colour, 0.45 + 0.55 * Math.min(share, 1), () => context.box(left + p, top, left + p + 1, base));
    });
  });
}

function transferAt(layout, x, y) {
  const { scene, spans, lanesTop } = layout;
  const lane = Math.floor((y - lanesTop) / LANE_HEIGHT);
  const near = spans.filter((span) => {
    const [from, to] = spanPixels(layout, span);
    return span.lane === lane && x >= from - 2 && x <= to + 2;
  });
  if (!near.length) return null;
  const sum = (name) => near.reduce((total, span) => total + span[name], 0);
  const { line_id } = near.reduce((a, b) => (b.wait_ns > a.wait_ns ? b : a));
  const [place, source] = scene.transfers.lines[line_id] ?? [];
  return {
    tip: [
      tipRow(scene.transfers.lanes[lane].heading, formatCount(sum("count")), true),
      sum("nbytes") > 0 && tipRow("copied", formatBytes(sum("nbytes"))),
      tipRow("blocked", formatDuration(sum("wait_ns"))),
      place && tipRow(sum("count") > 1 ? "longest at" : "at", place),
      source && h("div.gd-code", {}, source),
    ],
    message: place && { highlight: { key: line_id, by: "line" } },
  };
}

// Paints the Training tab's curves and its heat map. Needs dom.js, units.js, frames.js and canvas.js.
// A `frame` is what they share: {grid, range, marks, theme}. In a grid, -Infinity means no value.

const GUTTER = 190;
const HEAT_HEIGHT = 340;
const LINE_COLOURS = ["#4c8fe8", "#3cb68d", "#a57de6", "#f4a142", "#45bcd8", "#e583b4"];
// The same as in training_plot.py. Red is kept for NaN and inf.
const SMALLER = "#2f7df6";
const LARGER = "#e8a200";
const CHANGE_DECADES = 2;
const OFF_THE_TOP = 1000; // times the 90th percentile

const isBad = (value) => Number.isNaN(value) || value === Infinity;
const seriesOf = (grid, index) => grid.values.subarray(index * grid.skipped.length, (index + 1) * grid.skipped.length);
const columnAt = (grid, step) => Math.floor((step - grid.start) / grid.width);

function formatValue(value) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "inf" : "no value kept";
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e5) ? value.toExponential(2).replace(/\.?0*e\+?/, "e") : `${+value.toPrecision(3)}`;
}

// The columns in view, and where steps are on a canvas.
function stepAxis({ grid, range }, left, right) {
  const px = (step) => left + ((step - range[0]) / (range[1] - range[0])) * (right - left);
  const edge = (column) => clamp(px(grid.start + column * grid.width), left, right);
  const first = Math.max(columnAt(grid, range[0]), 0);
  const stop = Math.min(columnAt(grid, range[1] - 1) + 1, grid.skipped.length);
  const stepAt = (x) => clamp(Math.floor(range[0] + ((x - left) / (right - left)) * (range[1] - range[0])), range[0], range[1] - 1);
  return { grid, left, right, px, edge, first, stop, stepAt };
}

function prepare(canvas, height, theme) {
  const context = contextOf(canvas, canvas.clientWidth, height);
  context.font = `11px ${theme.font}`;
  return context;
}

function paintSteps(context, { range, theme }, axis, y) {
  for (const { value, text } of positionTicks("event", [range[0], range[1] - 1 || 1], axis.right - axis.left)) {
    const x = axis.px(value + 0.5);
    const fits = x + context.measureText(text).width / 2 <= axis.right + 8;
    if (fits) label(context, theme, text, x, y, "center", theme.muted);
  }
}

function paintStepMarks(context, { marks, range, theme }, axis, top, bottom, labelled) {
  let taken = []; // a label is left out where an earlier, more important one stands
  for (const mark of marks.filter(({ step }) => step >= range[0] && step < range[1])) {
    // It stands before a narrow column, which it would hide.
    const x = axis.px(mark.step + (axis.px(1) - axis.px(0) >= 10 ? 0.5 : 0));
    context.fillStyle = theme[mark.tone];
    const isHidden = mark !== marks[0] && Math.abs(x - axis.px(marks[0].step)) < 2;
    if (isHidden) continue;
    if (mark.tone === "error") context.box(x - 1.5, top, x, bottom);
    else for (let y = top; y < bottom; y += 7) context.box(x - 1, y, x, Math.min(y + 4, bottom));
    const width = context.measureText(mark.label).width;
    const from = [x + 4, x - width - 5].find((at) => at >= axis.left && at + width <= axis.right && taken.every(([a, b]) => at > b || at + width < a));
    if (!labelled || from === undefined) continue;
    taken = [...taken, [from - 6, from + width + 6]];
    label(context, theme, mark.label, from, top + 5, "left", theme[mark.tone]);
  }
}

// Logarithmic where the values span orders of magnitude. The last steps of an explosion go off the
// top, or they would flatten all the others.
function valueAxis(values, top, bottom) {
  const sorted = Float64Array.from(values).sort();
  const [least = 0, smallest] = [sorted[0], sorted.find((value) => value > 0)];
  const high90 = sorted[Math.floor(sorted.length * 0.9)];
  const most = Math.min(sorted.at(-1) ?? 0, high90 > 0 ? OFF_THE_TOP * high90 : Infinity);
  const isLog = least >= 0 && most > 30 * smallest;
  let [low, high] = isLog ? [Math.log10(smallest), Math.log10(most)] : [least, most];
  const margin = Math.max((high - low) * 0.06, isLog ? 0 : Math.abs(high) * 0.02) || 1;
  [low, high] = [low - margin, high + margin];
  const step = Math.max(roundStep((high - low) / 4), isLog ? 1 : 0);
  const ticks = [];
  for (let i = Math.ceil(low / step); i * step <= high; i++) ticks.push(isLog ? 10 ** (i * step) : i * step);
  return { ticks, py: (value) => bottom - ((clamp(isLog ? Math.log10(value) : value, low, high) - low) / (high - low)) * (bottom - top) };
}

// Returns the axis of steps. `indices` are the series to draw.
function paintCurves(canvas, frame, indices, { height, left, isLoss }) {
  const { grid, theme } = frame;
  const context = prepare(canvas, height, theme);
  const axis = stepAxis(frame, left, canvas.clientWidth - 8);
  const [top, bottom] = [isLoss ? 14 : 6, height - (isLoss ? 8 : 20)];
  const lines = indices.map((index) => seriesOf(grid, index));
  const { ticks, py } = valueAxis(lines.flatMap((line) => [...line.subarray(axis.first, axis.stop)].filter(Number.isFinite)), top, bottom);
  context.fillStyle = theme.border;
  context.box(left, bottom, axis.right, bottom + 1);
  for (const value of ticks) {
    context.paint(theme.border, 0.6, () => context.box(left, py(value), axis.right, py(value) + 1));
    label(context, theme, formatValue(value), left - 6, py(value), "right", theme.muted);
  }
  for (let c = axis.first; c < axis.stop; c++) {
    const [x0, x1] = [axis.edge(c), axis.edge(c + 1)];
    if (lines.some((line) => isBad(line[c]))) context.paint(theme.error, 0.16, () => context.box(x0, top, x1, bottom));
    if (isLoss && grid.skipped[c]) context.paint(theme.muted, 1, () => context.box((x0 + x1) / 2 - 1, bottom + 2, (x0 + x1) / 2 + 1, height));
  }
  Object.assign(context, { lineWidth: 1.5, lineJoin: "round", lineCap: "round" });
  lines.forEach((line, place) => {
    context.beginPath();
    let drawing = false;
    for (let c = axis.first; c < axis.stop; c++) {
      const point = [(axis.edge(c) + axis.edge(c + 1)) / 2, py(line[c])];
      if (isBad(line[c])) drawing = false;
      if (!Number.isFinite(line[c])) continue;
      if (!drawing) context.moveTo(point[0] - 0.5, point[1]); // so that a lone value shows
      context.lineTo(...point);
      drawing = true;
    }
    context.strokeStyle = LINE_COLOURS[place % LINE_COLOURS.length];
    context.stroke();
  });
  paintStepMarks(context, frame, axis, isLoss ? 0 : top, bottom, isLoss);
  if (!isLoss) paintSteps(context, frame, axis, height - 8);
  return axis;
}

// A thinned run lacks some steps. A gap takes the lower of its neighbours, so a spike stays narrow.
function withoutGaps(line) {
  const filled = line.slice();
  for (let c = 0, last = -1; c < line.length; c++) {
    if (line[c] === -Infinity) continue;
    if (last >= 0) filled.fill(isBad(line[last]) ? line[c] : isBad(line[c]) ? line[last] : Math.min(line[last], line[c]), last + 1, c);
    last = c;
  }
  return filled;
}

// Returns the levels of a series: from -1 to 1, Infinity for NaN and inf, and NaN for no value.
function heatScale(grid, indices, usual, relative) {
  const sizes = indices.map((index) => usual[index]).filter(Boolean).map(Math.log10).sort((a, b) => a - b);
  const [low, high] = [(sizes[Math.floor(sizes.length * 0.05)] ?? 0) - 0.5, (sizes.at(-1) ?? 0) + 0.5];
  const level = (size, index) =>
    relative ? (usual[index] ? Math.log10(size / usual[index]) / CHANGE_DECADES : -1) : (2 * (Math.log10(size) - low)) / (high - low) - 1;
  return {
    ends: relative ? [`÷${10 ** CHANGE_DECADES}`, `×${10 ** CHANGE_DECADES}`] : [low, high].map((end) => formatValue(+(10 ** end).toPrecision(1))),
    levels: (index) => withoutGaps(seriesOf(grid, index)).map((size) => (isBad(size) ? Infinity : size < 0 ? NaN : clamp(level(size, index), -1, 1))),
  };
}

function shortened(context, text, width) {
  let start = 0;
  while (start < text.length && context.measureText((start ? "…" : "") + text.slice(start)).width > width) start++;
  return (start ? "…" : "") + text.slice(start);
}

// `rows` are {index, title, picked}. With too many for the height, a band shows several, and in each
// column the one that stands out most. Returns the axis, and `rowAt(y, column)`.
function paintHeat(canvas, frame, rows, scale) {
  const { theme } = frame;
  const perBand = Math.max(Math.ceil((2 * rows.length) / HEAT_HEIGHT), 1);
  const bands = Math.ceil(rows.length / perBand);
  const bandHeight = Math.min(HEAT_HEIGHT / Math.max(bands, 1), 18);
  const bottom = Math.round(bands * bandHeight);
  const context = prepare(canvas, bottom + 20, theme);
  const axis = stepAxis(frame, Math.min(GUTTER, canvas.clientWidth / 3), canvas.clientWidth - 8);
  const levels = rows.map((row) => scale.levels(row.index));
  const standsOut = (row, column) => Math.abs(levels[row][column]) + 1 || 0;
  function rowIn(band, column) {
    let best = band * perBand;
    for (let row = best + 1; row < Math.min((band + 1) * perBand, rows.length); row++) if (standsOut(row, column) > standsOut(best, column)) best = row;
    return best;
  }
  for (let band = 0; band < bands; band++) {
    const [y0, y1] = [band * bandHeight, (band + 1) * bandHeight - (bandHeight >= 8 ? 1 : 0)];
    for (let c = axis.first; c < axis.stop; c++) {
      const level = levels[rowIn(band, c)][c];
      if (Number.isNaN(level)) continue;
      const box = () => context.box(axis.edge(c), y0, axis.edge(c + 1), y1);
      context.paint(theme.fg, 0.05, box);
      context.paint(level === Infinity ? theme.error : level < 0 ? SMALLER : LARGER, Math.min(Math.abs(level), 1), box);
    }
  }
  const yOf = (row) => (Math.floor(row / perBand) + 0.5) * bandHeight;
  const written = [];
  const picked = [...rows.keys()].filter((row) => rows[row].picked);
  for (const row of [...picked, ...rows.keys()]) {
    const y = clamp(yOf(row), 6, Math.max(bottom - 4, 6));
    if (written.some((other) => Math.abs(other - y) < (bandHeight >= 11 ? 8 : 14))) continue;
    written.push(y);
    label(context, theme, shortened(context, rows[row].title, axis.left - 12), axis.left - 9, y, "right", rows[row].picked ? theme.accent : theme.muted);
  }
  context.fillStyle = theme.accent;
  for (const row of picked) context.box(axis.left - 5, yOf(row) - Math.max(bandHeight / 2, 2), axis.left - 1, yOf(row) + Math.max(bandHeight / 2, 2));
  paintStepMarks(context, frame, axis, 0, bottom + 3, false);
  paintSteps(context, frame, axis, bottom + 12);
  label(context, theme, "step", axis.left - 30, bottom + 12, "right", theme.muted);
  return { ...axis, rowAt: (y, column) => (y >= 0 && y < bands * bandHeight ? rows[rowIn(Math.floor(y / bandHeight), column)] : undefined) };
}

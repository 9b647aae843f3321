// Sizes, durations and axis ticks. The texts match units.py.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const TIME_UNITS = [["h", 3.6e12], ["min", 6e10], ["s", 1e9], ["ms", 1e6], ["µs", 1e3], ["ns", 1]];

function byteUnit(bytes) {
  let unit = 0;
  while (Math.abs(bytes) / 1024 ** unit >= 1023.95 && unit < BYTE_UNITS.length - 1) unit++;
  return unit;
}

function formatBytes(bytes) {
  const unit = byteUnit(bytes);
  return `${(bytes / 1024 ** unit).toFixed(unit ? 1 : 0)} ${BYTE_UNITS[unit]}`;
}

function formatDuration(ns) {
  const [name, scale] = TIME_UNITS.find((unit) => Math.abs(ns) >= unit[1]) ?? TIME_UNITS.at(-1);
  return `${(ns / scale).toFixed(scale === 1 || Math.abs(ns / scale) >= 100 ? 0 : 1)} ${name}`;
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= least * 0.999);
}

const decimalsFor = (step) => Math.min(Math.max(Math.ceil(-Math.log10(step) - 1e-9), 0), 12);

function byteTicks(top, most) {
  const unit = byteUnit(top);
  const step = Math.max(roundStep(top / 1024 ** unit / most), unit ? 0 : 1);
  return Array.from({ length: Math.floor(top / 1024 ** unit / step) + 1 }, (_, i) => ({
    value: i * step * 1024 ** unit,
    text: i ? `${(i * step).toFixed(decimalsFor(step))} ${BYTE_UNITS[unit]}` : "0",
  }));
}

// Minutes and hours serve only where a tick is that long, or they would need many decimals.
function timeUnit([x0, x1]) {
  const reach = Math.max(Math.abs(x0), Math.abs(x1));
  return TIME_UNITS.find(([, scale]) => (scale > 1e9 ? x1 - x0 >= 5 * scale : reach >= scale)) ?? TIME_UNITS.at(-1);
}

// A position, as exact as a chart of this range can show it.
function formatPosition(x, axis, range) {
  if (axis === "event") return x < 0 ? "the start" : `event ${formatCount(Math.floor(x))}`;
  const [name, scale] = timeUnit(range);
  return `${(x / scale).toFixed(decimalsFor(Math.max((range[1] - range[0]) / 500, 1) / scale))} ${name}`;
}

function positionTicks(axis, range, width) {
  const [name, scale] = axis === "time" ? timeUnit(range) : ["", 1];
  const [low, high] = range.map((x) => x / scale);
  const textOf = (value, step) =>
    axis === "time" ? `${value.toFixed(decimalsFor(step))} ${name}` : formatCount(value || 0);
  const stepFor = (pixels) => Math.max(roundStep(((high - low) * pixels) / width), 1 / scale);
  const step = stepFor(Math.max(70, 7 * textOf(high, stepFor(70)).length + 24));
  const ticks = [];
  for (let i = Math.ceil(Math.max(low, axis === "time" ? low : 0) / step); i * step <= high; i++) {
    ticks.push({ value: i * step * scale, text: textOf(i * step, step) });
  }
  return ticks;
}

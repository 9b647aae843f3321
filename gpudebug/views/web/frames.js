// Turns the frames that scene.py makes into one value for each column of pixels.

const FRAME_TYPES = {
  x: Float64Array, seq: Int32Array, total: Float64Array, low: Float32Array, bands: Float32Array,
  reserved_x: Float64Array, reserved: Float32Array, workers: Uint8Array,
  process_x: Float64Array, process: Float32Array, process_line: Uint16Array,
};
const BAR_TYPES = { id: Int32Array, x0: Float64Array, x1: Float64Array, nbytes: Float64Array, band: Uint8Array };

function withBytes(value, buffers) {
  if (value?.constructor !== Object) return value;
  if ("buffer_index" in value) return buffers[value.buffer_index];
  return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, withBytes(item, buffers)]));
}

// Copies, because a message's buffers need not be aligned.
function unpack(fields, types) {
  const result = { ...fields };
  for (const [name, Type] of Object.entries(types)) {
    const { buffer, byteOffset, byteLength } = fields[name];
    result[name] = new Type(buffer.slice(byteOffset, byteOffset + byteLength));
  }
  return result;
}

const decodeFrame = (frame) => ({ ...unpack(frame, FRAME_TYPES), bars: frame.bars && unpack(frame.bars, BAR_TYPES) });
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// Calls `paint(pixel, step)` for every step at every pixel that it touches, however brief it is.
function eachPixel(starts, end, [x0, x1], width, paint) {
  const pixel = (x) => Math.floor(((x - x0) / (x1 - x0)) * width);
  for (let step = 0; step < starts.length && starts[step] <= x1; step++) {
    const until = starts[step + 1] ?? end;
    if (until < x0 || (until === x0 && starts[step] < x0)) continue;
    const first = clamp(pixel(starts[step]), 0, width - 1);
    const stop = clamp(pixel(until), first + 1, width);
    for (let p = first; p < stop; p++) paint(p, step);
  }
}

// For each pixel, its highest step. A later frame covers an earlier one where it has data.
function rasterise(frames, range, width, workerCount) {
  const cells = new Array(width);
  const reserved = new Float64Array(width).fill(NaN);
  const process = new Array(width).fill(null);
  const workers = Array.from({ length: workerCount }, () => new Uint8Array(width));
  for (const frame of frames) {
    eachPixel([frame.x0], frame.x1, range, width, (p) => {
      cells[p] = null;
      reserved[p] = NaN;
      process[p] = null;
      for (const heights of workers) heights[p] = 0;
    });
    eachPixel(frame.x, frame.x1, range, width, (p, step) => {
      const cell = (cells[p] ??= { frame, step, low: Infinity, steps: 0 });
      if (frame.total[step] > frame.total[cell.step]) cell.step = step;
      // A step stands for other events only within its own column; after that it just lasts.
      const within = range[0] + (p / width) * (range[1] - range[0]) < frame.x[step] + frame.column_width;
      const low = within ? frame.low[step] : frame.total[step];
      cell.low = Math.min(cell.low, low);
      cell.steps += low < frame.total[step] * 0.9999 ? 3 : 1;
    });
    eachPixel(frame.reserved_x, frame.x1, range, width, (p, step) => {
      reserved[p] = Math.max(reserved[p] || 0, frame.reserved[step]);
    });
    eachPixel(frame.process_x, frame.x1, range, width, (p, step) => {
      if (!(process[p]?.bytes > frame.process[step])) process[p] = { bytes: frame.process[step], line: frame.process_line[step] };
    });
    const columns = workerCount && frame.workers.length / workerCount;
    const starts = Array.from({ length: columns }, (_, c) => frame.x0 + (c * (frame.x1 - frame.x0)) / columns);
    eachPixel(starts, frame.x1, range, width, (p, c) => {
      workers.forEach((heights, w) => (heights[p] = Math.max(heights[p], frame.workers[w * columns + c])));
    });
  }
  return { cells, reserved, process, workers };
}

const totalOf = (cell) => (cell ? cell.frame.total[cell.step] : 0);

function bandBytes({ frame, step }) {
  const count = frame.bands.length / frame.x.length;
  return frame.bands.subarray(step * count, (step + 1) * count);
}

// Gives each block in range the first row where it fits, the largest blocks first.
function packBars(bars, [x0, x1], maxRows) {
  const inRange = [...bars.id.keys()].filter((i) => bars.x1[i] >= x0 && bars.x0[i] <= x1);
  const rows = [];
  let leftOut = 0;
  for (const i of inRange.sort((a, b) => bars.nbytes[b] - bars.nbytes[a] || bars.x0[a] - bars.x0[b])) {
    const bar = Object.fromEntries(Object.keys(BAR_TYPES).map((name) => [name, bars[name][i]]));
    const row = rows.find((others) => others.every((other) => other.x1 <= bar.x0 || other.x0 >= bar.x1));
    if (row) row.push(bar);
    else if (rows.length < maxRows) rows.push([bar]);
    else leftOut++;
  }
  return { rows, leftOut };
}

// What is under the pointer: its tooltip, and the message that a click sends. Needs paint.js.

const SNAP_PIXELS = 3;

const swatch = (band) => h("span.gd-swatch", { style: `background:${band.colour}`, "data-kind": band.kind });
const tipRow = (name, value, active) => h(`div.gd-tip-row${active ? ".gd-active" : ""}`, {}, h("span", {}, name), h("span", {}, value));

function targetAt(layout, x, y) {
  if (x < 0 || x > layout.right + SNAP_PIXELS) return null;
  if (y >= layout.lanesTop) return transferAt(layout, x, y);
  if (y >= CHART_HEIGHT) return workerAt(layout, y);
  if (x < layout.left - SNAP_PIXELS || y > layout.axisTop) return null;
  if (y >= layout.barsTop) return barAt(layout, x, y) ?? stepAt(layout, x, y);
  return (y < MARGIN.top && markAt(layout, x)) || stepAt(layout, x, y);
}

function workerAt({ scene, workerHeight }, y) {
  const worker = scene.workers[Math.floor((y - CHART_HEIGHT) / workerHeight)];
  return worker && {
    tip: [tipRow(worker.name, `peak ${formatBytes(worker.peak_bytes)}`, true), worker.failed && h("div.gd-error", {}, "An allocation failed")],
    message: { set: { scope: worker.scope } },
  };
}

function barAt(layout, x, y) {
  const { scene, bars, barsTop, barHeight, range } = layout;
  const row = Math.floor((y - barsTop) / barHeight);
  const bar = bars.rows[row]?.find((bar) => {
    const [x0, , x1] = barBox(layout, bar, row);
    return x >= x0 - 1 && x <= x1 + 1;
  });
  if (!bar) return null;
  const { axis } = scene.settings;
  const older = bar.x0 <= scene.extent[0];
  const lifetime = axis === "time" ? formatDuration(bar.x1 - bar.x0) : formatCount(bar.x1 - bar.x0, "event");
  return {
    tip: [
      tipRow([swatch(scene.bands[bar.band]), scene.bands[bar.band].label], formatBytes(bar.nbytes), true),
      tipRow("allocated", older ? "before the recording" : formatPosition(bar.x0, axis, range)),
      tipRow("freed", bar.x1 === Infinity ? "not yet" : formatPosition(bar.x1, axis, range)),
      !older && bar.x1 < Infinity && tipRow("lifetime", lifetime),
    ],
    message: { block: { block_id: bar.id, x: layout.at(x) } },
  };
}

function markAt({ scene, failures, findings, logs, range, px }, x) {
  const nearest = (marks) =>
    marks.filter((mark) => Math.abs(px(mark.x) - x) <= 7).sort((a, b) => Math.abs(px(a.x) - x) - Math.abs(px(b.x) - x))[0];
  const failure = nearest(failures);
  const finding = nearest(findings);
  const mark = failure ?? finding ?? nearest(logs);
  return mark && {
    x: mark.x,
    tip: [
      tipRow(failure ? "Failed allocation" : finding ? "Found by a check" : "Log record", formatPosition(mark.x, scene.settings.axis, range), true),
      h(`div.gd-${failure ? "error" : severityName(mark.severity)}`, {}, mark.text),
      mark.count > 1 && h("div.gd-muted", {}, `and ${formatCount(mark.count - 1)} more near it`),
    ],
    message: { pick: { x: mark.x, seq: mark.seq, time_ns: mark.time_ns, failure: Boolean(failure), finding: mark.finding } },
  };
}

// The highest state within a few pixels, so that a spike is easy to hit.
function stepAt(layout, x, y) {
  const { scene, cells, reserved, process, left, columns, range, px, py } = layout;
  let p = clamp(Math.floor(x - left), 0, columns - 1);
  for (let q = Math.max(p - SNAP_PIXELS, 0), stop = p + SNAP_PIXELS; q <= stop; q++) {
    if (totalOf(cells[q]) > totalOf(cells[p])) p = q;
  }
  const cell = cells[p];
  if (!cell) return null;
  const { frame, step } = cell;
  const position = px(frame.x[step]) >= left + p - 1 ? frame.x[step] : layout.at(left + p);
  let below = 0, band;
  const rows = [...bandBytes(cell)].map((bytes, index) => {
    if (bytes <= 0) return null;
    const under = y <= py(below) && y > py(below + bytes);
    if (under) band = index;
    below += bytes;
    return tipRow([swatch(scene.bands[index]), scene.bands[index].label], formatBytes(bytes), under);
  });
  const seq = frame.seq[step];
  const { axis } = scene.settings;
  return {
    x: position,
    tip: [
      h("div.gd-tip-head", {}, tipRow(formatPosition(position, axis, range), formatBytes(frame.total[step]), true)),
      rows.reverse(),
      reserved[p] > 0 && tipRow([h("span.gd-dashes"), "reserved"], formatBytes(reserved[p])),
      process[p] && [
        tipRow([h("span.gd-stroke"), `process (${scene.process.figure})`], `${formatBytes(process[p].bytes)}, ${processRise(scene, process[p].bytes)}`),
        scene.process.lines[process[p].line] && tipRow("last moved at", scene.process.lines[process[p].line]),
      ],
      axis === "time" && seq >= 0 && h("div.gd-muted", {}, `after event ${formatCount(seq)}`),
    ],
    message: { pick: { x: position, seq, band, total: frame.total[step] } },
  };
}

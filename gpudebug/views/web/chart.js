// The canvas: zooming, dragging, hovering and asking for sharper frames. Needs pointer.js.

const DRAG_PIXELS = 4;
const DOUBLE_CLICK_MS = 500; // as Windows and macOS allow
const SCROLL_GRACE_MS = 350;

// `memory` outlives the element: {range, squeezed, fitProcess}. A range of null follows the whole recording.
function createChart({ memory, send: sendNow, fetchFrame, onLayout, signal }) {
  const canvas = h("canvas.gd-canvas", { role: "img" });
  const map = h("canvas.gd-map", { title: "The range in view; drag to move it", onpointerdown: moveByMap, onpointermove: moveByMap });
  const [rule, cursor, brush, tip] = ["rule", "cursor", "brush", "tip"].map((name) => h(`div.gd-${name}`, { hidden: "" }));
  const element = h("div.gd-chart", OWNS_KEYS, canvas, brush, cursor, rule, tip);
  const schedule = oncePerFrame(() => scene && element.clientWidth && draw());
  const readTheme = followTheme(element, schedule, signal);
  let scene, overview, detail, layout, drag, pointer, selection, clickTimer;
  let highlighted = -1;
  let switched = {};
  let fetching = false;
  let scrolledAt = -Infinity;

  const range = () => memory.range ?? scene.extent;

  function send(message, delay) {
    clearTimeout(clickTimer);
    if (delay) clickTimer = setTimeout(sendNow, delay, message);
    else if (message) sendNow(message);
  }

  function setRange(x0, x1) {
    const [low, high] = scene.extent;
    const span = clamp(x1 - x0, Math.min(scene.settings.axis === "time" ? 20 : 4, high - low), high - low);
    const start = clamp((x0 + x1 - span) / 2, low, high - span);
    memory.range = span < high - low ? [start, start + span] : null;
    if (layout) sharpen(); // the kernel works while the old frame is drawn stretched
    schedule();
  }

  function zoom(factor, around) {
    const [x0, x1] = range();
    if (factor < 1 && x1 - x0 <= (scene.settings.axis === "time" ? 20.001 : 4.001)) return;
    setRange(around + (x0 - around) * factor, around + (x1 - around) * factor);
  }

  const pan = (distance, [x0, x1] = range()) => setRange(x0 + distance, x1 + distance);
  const reset = () => setRange(...scene.extent);

  function draw() {
    const theme = readTheme();
    const floor = (memory.squeezed ?? scene.squeezed) ? scene.baseline_bytes : 0;
    if (!memory.range && overview.exact) detail = null;
    layout = layOut(scene, [overview, detail].filter(Boolean), range(), element.clientWidth, floor, memory.fitProcess);
    paintChart(canvas, layout, { theme, highlighted, blockId: selection?.block_id });
    onLayout(layout);
    paintMap(map, overview, layout, theme);
    const [from, to] = range().map((x) => formatPosition(x, scene.settings.axis, range()));
    const blocks = formatCount(layout.bars.rows.flat().length, "block");
    const process = layout.mostProcess ? `; process ${processRise(scene, layout.mostProcess)}` : "";
    canvas.setAttribute("aria-label", `Live bytes from ${from} to ${to}: at most ${formatBytes(layout.highest)}; ${blocks} drawn${process}`);
    drawSelection();
    hover();
    element.setAttribute("aria-busy", !isSharp());
    sharpen();
  }

  function isSharp() {
    const [x0, x1] = range();
    if (!memory.range && overview.exact) return true;
    return detail?.asked.x0 === x0 && detail.asked.x1 === x1 && detail.asked.scene === scene;
  }

  // One request at a time: a slow kernel gets the latest range, not a queue of old ones.
  async function sharpen() {
    const [x0, x1] = range();
    if (isSharp()) return;
    element.setAttribute("aria-busy", true);
    if (fetching) return;
    fetching = true;
    const asked = { x0, x1, scene };
    const frame = await fetchFrame({ x0, x1, columns: layout.columns });
    fetching = false;
    if (frame && frame.look === scene.look) detail = { ...frame, asked };
    if (frame) schedule();
  }

  function place(marker, x0, x1 = x0) {
    const [from, to] = [layout.px(x0), layout.px(x1)];
    marker.hidden = !(to >= layout.left && from <= layout.right);
    const left = Math.floor(Math.max(from, layout.left));
    const width = Math.max(Math.min(to, layout.right) - left, 1);
    marker.style.cssText = `left:${left}px;width:${width}px;top:${MARGIN.top}px;height:${layout.axisTop - MARGIN.top}px`;
  }

  function drawSelection() {
    const [x0, x1] = drag?.span ?? selection?.span ?? [];
    place(cursor, x1 === undefined ? x0 : NaN);
    place(brush, x0, x1 ?? NaN);
  }

  function hover() {
    const target = pointer && !drag?.moved && targetAt(layout, ...pointer);
    tip.hidden = !target;
    place(rule, target?.x ?? NaN);
    canvas.style.cursor = drag?.moved && !drag.brushes ? "grabbing" : target && target.x === undefined ? "pointer" : "crosshair";
    if (!target) return;
    fill(tip, target.tip);
    const [x, y] = pointer;
    const left = x + 16 + tip.offsetWidth > layout.width ? x - 16 - tip.offsetWidth : x + 16;
    tip.style.cssText = `left:${Math.max(left, 0)}px;top:${clamp(y - 20, 0, Math.max(layout.height - tip.offsetHeight, 0))}px`;
  }

  function moveByMap(event) {
    if (event.type === "pointerdown") map.setPointerCapture(event.pointerId);
    if (!map.hasPointerCapture(event.pointerId)) return;
    const [low, high] = scene.extent;
    pan(low + (event.offsetX / map.clientWidth) * (high - low) - (range()[0] + range()[1]) / 2);
  }

  const listeners = {
    pointerdown(event) {
      if (event.button || !layout) return;
      canvas.setPointerCapture(event.pointerId);
      // With everything in view there is nowhere to pan to.
      drag = { from: event.offsetX, range: range(), brushes: event.shiftKey || !memory.range };
    },
    pointermove(event) {
      if (!layout) return;
      pointer = [event.offsetX, event.offsetY];
      if (drag) drag.moved ||= Math.abs(event.offsetX - drag.from) > DRAG_PIXELS;
      if (drag?.moved && drag.brushes) {
        drag.span = [drag.from, event.offsetX].map((x) => clamp(layout.at(x), ...range())).sort((a, b) => a - b);
        drawSelection();
      } else if (drag?.moved) {
        pan(layout.at(drag.from) - layout.at(event.offsetX), drag.range);
      }
      hover();
    },
    pointerup(event) {
      if (!drag) return;
      const message = drag.moved ? drag.span && { brush: drag.span } : targetAt(layout, event.offsetX, event.offsetY)?.message;
      if (drag.span) selection = { span: drag.span };
      // A click waits to see whether it is half of a double-click, if that would lose anything.
      const mayBeDouble = !drag.moved && (memory.range || selection);
      drag = null;
      if (message) send(message, mayBeDouble && DOUBLE_CLICK_MS);
      hover();
    },
    pointercancel: () => (drag = null),
    pointerleave() {
      pointer = null;
      if (layout) hover();
    },
    // Jupyter would take a shift-click to mean selecting cells.
    mousedown(event) {
      if (!event.shiftKey) return;
      event.preventDefault();
      event.stopPropagation();
    },
    dblclick() {
      send(null);
      reset();
    },
    wheel(event) {
      const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
      const passing = event.timeStamp - scrolledAt < SCROLL_GRACE_MS;
      if (!layout || (!event.ctrlKey && (passing || (!memory.range && (sideways || event.deltaY > 0))))) return;
      event.preventDefault();
      const pixels = (sideways ? event.deltaX : event.deltaY) * (event.deltaMode ? 32 : 1);
      const [x0, x1] = range();
      if (sideways) return pan((pixels / layout.columns) * (x1 - x0));
      const share = clamp((event.offsetX - layout.left) / layout.columns, 0, 1);
      // Around the spike that the pointer is on: a pixel's error would grow until it is out of view.
      const target = targetAt(layout, event.offsetX, event.offsetY)?.x;
      const near = target >= x0 && target <= x1 && pixels < 0;
      zoom(Math.exp(clamp(pixels, -500, 500) * (event.ctrlKey ? 0.01 : 0.003)), near ? target : x0 + share * (x1 - x0));
    },
  };
  for (const [name, listener] of Object.entries(listeners)) canvas.addEventListener(name, listener, { passive: false });

  element.addEventListener("keydown", (event) => {
    const [x0, x1] = range();
    const zoomIn = () => zoom(0.5, (x0 + x1) / 2);
    const action = {
      ArrowLeft: () => pan((x0 - x1) / 5),
      ArrowRight: () => pan((x1 - x0) / 5),
      "+": zoomIn,
      "=": zoomIn,
      "-": () => zoom(2, (x0 + x1) / 2),
      0: reset,
      p: () => send({ pick: { x: scene.peak.x, seq: scene.peak.seq, total: scene.peak.bytes } }),
      Escape: () => send({ clear: true }),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  });
  // A page that is being scrolled keeps scrolling as the chart passes under the pointer.
  const noteScroll = (event) => event.target.contains(element) && (scrolledAt = event.timeStamp);
  document.addEventListener("scroll", noteScroll, { capture: true, passive: true, signal });

  return {
    element, map, reset, setRange, redraw: schedule,
    showScene(next) {
      const hasNewAxis = scene && next.settings.axis !== scene.settings.axis;
      if (next.look !== scene?.look) detail = null;
      scene = next;
      overview = decodeFrame(next.overview);
      if (hasNewAxis) {
        // Converting rounds a range to whole events, so switching straight back restores it instead.
        const [left, [x0, x1]] = [memory.range, next.range ?? next.extent];
        const restored = left && left === switched.to && switched.from;
        setRange(...(restored || [x0 - (x1 - x0) / 50, x1 + (x1 - x0) / 50]));
        switched = { from: left, to: memory.range };
      }
      schedule();
    },
    showSelection(next) {
      selection = next;
      schedule();
    },
    highlight(band) {
      highlighted = band;
      schedule();
    },
  };
}

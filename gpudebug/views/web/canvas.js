// What the charts on a canvas share. Needs dom.js.

const THEME_COLOURS = ["fg", "bg", "muted", "border", "accent", "error", "warning"];

// Calls `redraw` when the element's size or the theme changes. Returns a function that gives the
// theme's colours resolved, as a canvas needs them.
function followTheme(element, redraw, signal) {
  const probes = THEME_COLOURS.map((name) => h("span.gd-probe", { style: `color:var(--gd-${name})` }));
  element.append(...probes);
  const resizes = new ResizeObserver(redraw);
  resizes.observe(element);
  const themes = new MutationObserver(redraw);
  for (const root of [document.documentElement, document.body]) themes.observe(root, { attributes: true });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw, { signal });
  signal?.addEventListener("abort", () => [resizes, themes].forEach((observer) => observer.disconnect()));
  return () => ({
    ...Object.fromEntries(THEME_COLOURS.map((name, i) => [name, getComputedStyle(probes[i]).color])),
    font: getComputedStyle(element).fontFamily,
  });
}

// Gives a function that has `draw` run before the next frame, once however often it is called.
function oncePerFrame(draw) {
  let scheduled = false;
  return () => {
    if (scheduled) return;
    scheduled = true;
    requestAnimationFrame(() => {
      scheduled = false;
      draw();
    });
  };
}

function contextOf(canvas, width, height) {
  const ratio = window.devicePixelRatio || 1;
  const size = { width: Math.round(width * ratio), height: Math.round(height * ratio) };
  if (canvas.width !== size.width || canvas.height !== size.height) Object.assign(canvas, size);
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d");
  context.setTransform(ratio, 0, 0, ratio, 0, 0);
  context.clearRect(0, 0, width + 1, height + 1);
  // Whole device pixels, so that neighbours meet without a seam.
  const snap = (value) => Math.round(value * ratio) / ratio;
  // Filled one by one: a single path of thousands of boxes is far slower.
  context.box = (x0, y0, x1, y1) => {
    const height = snap(y1) - snap(y0);
    if (height) context.fillRect(snap(x0), snap(y0), snap(x1) - snap(x0), height);
  };
  context.paint = (colour, alpha, trace) => {
    context.beginPath();
    context.fillStyle = colour;
    context.globalAlpha = alpha;
    trace();
    context.fill();
    context.globalAlpha = 1;
  };
  return context;
}

function label(context, theme, text, x, y, align, colour) {
  context.textAlign = align;
  context.textBaseline = "middle";
  context.lineJoin = "round";
  context.lineWidth = 3;
  context.strokeStyle = theme.bg;
  context.strokeText(text, x, y);
  context.fillStyle = colour;
  context.fillText(text, x, y);
}

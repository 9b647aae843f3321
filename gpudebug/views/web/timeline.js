// The whole timeline: toolbar, chart, legend, inspector and source. Needs chart.js and details.js.
// Its host, a kernel or the offline page, gets messages through `send` and answers with `show`.

function createTimeline({ memory, send, fetchFrame, signal }) {
  let scene, drawnToolbar, processInScale;
  let state = {};
  const chart = createChart({ memory, send, fetchFrame, onLayout, signal });
  const inspector = createInspector({ send, zoomTo: chart.setRange });
  const listing = createListing({ onPick: (line_id) => highlight(line_id, "line") });
  const [filters, axes, legend, hint, notice, folded] = ["filters", "group", "legend", "hint", "notice", "folded"].map((name) => h(`div.gd-${name}`));
  const live = h("span.gd-live");
  const reset = h("button.gd-button", { onclick: chart.reset }, "Reset zoom");
  const least = h("input.gd-search.gd-least", {
    ...OWNS_KEYS,
    placeholder: "least size",
    "aria-label": "Least size",
    title: "Leave out blocks smaller than this, such as 1 MiB",
    onchange: () => send({ set: { least: least.value } }),
    onkeydown: (event) => event.key === "Enter" && least.dispatchEvent(new Event("change")), // JupyterLab cancels its default
  });
  // Jupyter cancels Enter in an output, which would keep it from fields and buttons.
  const keepEnter = (event) => event.key === "Enter" && !event.shiftKey && !event.ctrlKey && event.stopPropagation();
  const element = h("div.gd-timeline", { onkeydown: keepEnter },
    h("div.gd-toolbar", {}, filters, least, live, notice, h("div.gd-view", {}, hint, chart.map, reset, axes)),
    chart.element, legend, folded, inspector.element, listing.element);

  function highlight(key, by) {
    const again = by === scene.settings.by && key === state.highlighted;
    send({ highlight: { key: again ? null : key, by } });
  }

  function onLayout(layout) {
    const zoomed = Boolean(memory.range);
    reset.hidden = chart.map.hidden = !zoomed;
    fill(hint, h("span", {}, zoomed ? "drag to pan · shift-drag to select" : "scroll to zoom · click or drag to list blocks"));
    legend.querySelector(".gd-reserved").hidden = !layout.mostReserved;
    processInScale = layout.processInScale;
  }

  function select(name, everything) {
    const choices = scene.choices[name];
    const chosen = scene.settings[name] ?? "";
    if (choices.length < 2 && !(everything && chosen)) return name === "scope" && h("b.gd-scope", {}, chosen);
    const options = (everything ? [["", everything], ...choices] : choices)
      .map(([value, text]) => h("option", { value, selected: value === chosen ? "" : null }, text));
    const label = { scope: "Memory space", by: "Stack by", stream: "Stream", thread: "Thread" }[name];
    return h(`select.gd-select.gd-${name}`, { "aria-label": label, onchange: (event) => send({ set: { [name]: event.target.value } }) }, options);
  }

  // Only on a change: rebuilding a menu closes it, and a live scene comes several times a second.
  function drawToolbar() {
    const wanted = JSON.stringify([scene.choices, scene.settings]);
    if (wanted === drawnToolbar) return;
    drawnToolbar = wanted;
    fill(filters, select("scope"), select("by"), select("stream", "all streams"), select("thread", "all threads"));
    fill(axes, scene.choices.axis.map(([axis, text]) =>
      h("button.gd-button", { "aria-pressed": axis === scene.settings.axis, onclick: () => send({ axis: { name: axis, range: memory.range ?? null } }) }, text)));
    if (!least.matches(":focus")) least.value = scene.settings.least ?? "";
  }

  function drawLegend() {
    const entry = (band) => {
      const older = band.kind === "older";
      const onclick = () => {
        if (!older) return highlight(band.key, scene.settings.by);
        memory.squeezed = !(memory.squeezed ?? scene.squeezed);
        chart.redraw();
      };
      return h("button.gd-entry", {
        onclick,
        disabled: ["other", "folded"].includes(band.kind) ? "" : null,
        "aria-pressed": band.key === state.highlighted,
        title: older ? "Squeeze it, or show it to scale" : band.label,
      }, swatch(band), band.label);
    };
    const fitProcess = () => {
      memory.fitProcess = !processInScale;
      chart.redraw();
    };
    const process = scene.process && h("button.gd-entry.gd-process", {
      onclick: fitProcess,
      title: `All that the process holds (${scene.process.figure}), lowered to begin where the traced memory does. Click to fit the scale to it, or not`,
    }, h("span.gd-stroke"), scene.process.label);
    const bands = scene.bands.length === 1 && scene.bands[0].kind === "other" && process ? [] : [...scene.bands].sort((a, b) => a.rank - b.rank);
    fill(legend, bands.map(entry), h("span.gd-entry.gd-reserved", { hidden: "" }, h("span.gd-dashes"), "reserved"), process);
  }

  // `nextState` has the highlighted key, the marked line and the selection.
  function show(nextScene, nextState) {
    if (nextScene !== scene) chart.showScene(nextScene);
    [scene, state] = [nextScene, nextState];
    drawToolbar();
    drawLegend();
    const isFiltered = ["least", "stream", "thread"].some((name) => scene.settings[name]);
    fill(folded, isFiltered && !scene.peak.bytes && h("div.gd-warning", { role: "status" }, "No block passes these filters."), scene.folded);
    live.hidden = !scene.running;
    live.textContent = `live · ${formatCount(scene.events, "event")}`;
    chart.highlight(scene.bands.findIndex((band) => band.key === state.highlighted));
    chart.showSelection(state.selection);
    inspector.show(state.selection, scene);
    listing.show(scene, { marked: state.marked, highlighted: scene.settings.by === "line" ? state.highlighted : null });
  }

  return { element, show, notify: (text) => (notice.textContent = text) };
}

// What stands under the chart: the selected blocks, and the source. Needs table.js and pointer.js.

function createInspector({ send, zoomTo }) {
  const table = createTable({ compact: true, onQuery: (query) => send({ query }), onSelect: (row) => send({ row }) });
  const heading = h("div.gd-heading");
  const stack = h("div.gd-stack");
  const element = h("div.gd-inspector", { hidden: "" }, heading, h("div.gd-split", {}, table.element, stack));

  const frame = ([place, name, source], style) =>
    h(`div.gd-frame${style}`, {},
      h("div", {}, h("b", {}, place), name !== "<module>" && ` in ${name}`),
      source && h("div.gd-code", { title: source }, source));

  function show(selection, scene) {
    element.hidden = !selection;
    if (!selection) return;
    const { span, title, notes } = selection;
    const precision = span.length > 1 && span[1] > span[0] ? span : scene.extent;
    const where = span.map((x) => formatPosition(x, scene.settings.axis, precision)).join(" to ");
    fill(heading,
      h("span", {}, h("b", {}, title), h("span.gd-muted", {}, [span.length > 1 ? ` from ${where}` : ` at ${where}`, ...notes].join(" · "))),
      span.length > 1 && h("button.gd-button", { onclick: () => zoomTo(...span) }, "Zoom to range"),
      h("button.gd-button", { onclick: () => send({ clear: true }), "aria-label": "Clear the selection" }, "✕"));
    table.show(selection.page, "No blocks.");
    stack.hidden = !selection.stack.length;
    const [own, inside] = [selection.stack.find((each) => each[3]), selection.stack.find((each) => each[0] === selection.inside)];
    fill(stack,
      inside && [h("div.gd-stack-title", {}, "Made inside a library"), own && frame(own, ""), frame(inside, ".gd-inside")],
      h("div.gd-stack-title", {}, "Stack, innermost first"),
      selection.stack.map((each) => frame(each, each[3] ? "" : ".gd-muted")));
  }

  return { element, show };
}

const LISTING_COLUMNS = [
  ["Own peak", "The most that this line's blocks held at any one time"],
  ["At peak", "What they held at the peak of the whole chart"],
  ["Retained", "What they still held at the end"],
];

function createListing({ onPick }) {
  const element = h("div.gd-lines");
  let scrolledTo = null;

  function show(scene, { highlighted, marked }) {
    const colours = new Map(scene.settings.by === "line" ? scene.bands.map((band) => [band.key, band.colour]) : []);
    const most = Math.max(1, ...scene.listing.flatMap((file) => file.rows.map((row) => row.bytes?.[0] ?? 0)));
    const longest = Math.max(-1, ...scene.listing.flatMap((file) => file.rows.map((row) => row.transfers?.wait_ns ?? -1)));
    const transfers = ({ wait_ns, counts, text } = {}) => longest >= 0 && [
      h("td.gd-amount", { title: text, style: `--share:${(100 * (wait_ns ?? 0)) / (longest || 1)}%` }, text && formatDuration(wait_ns)),
      h("td.gd-transfers", { title: text }, counts?.map(([colour, count]) => h("span", {}, swatch({ colour }), count))),
    ];
    const line = (filename) => (row) => {
      const colour = colours.get(row.line_id) ?? "var(--gd-muted)";
      const amount = (bytes) =>
        h("td.gd-amount", { style: `--share:${(100 * bytes) / most}%` }, bytes > 0 && formatBytes(bytes));
      const attributes = {
        style: `--colour:${colour}`,
        "aria-selected": "line_id" in row ? row.line_id === highlighted : null,
        "aria-current": marked?.[0] === filename && marked[1] === row.lineno,
        "data-raised": row.raised,
        onclick: () => "line_id" in row && onPick(row.line_id),
      };
      return h("tr", attributes,
        (row.bytes ?? [0, 0, 0]).map(amount),
        transfers(row.transfers),
        h("td.gd-lineno", {}, String(row.lineno)),
        h("td.gd-source.gd-code", {}, row.tokens.map(([style, text]) => (style ? h(`span.gd-${style}`, {}, text) : text))));
    };
    const section = ({ filename, rows }, index) =>
      h("tbody", {},
        h("tr", {},
          LISTING_COLUMNS.map(([name, title]) => h("th.gd-amount", { title }, index === 0 && name)),
          longest >= 0 && [
            h("th.gd-amount", { title: "How long its copies and waits blocked the host" }, index === 0 && "Blocked"),
            h("th", { title: "Copies to the host and to the GPU, and waits for the GPU" }, index === 0 && "Transfers"),
          ],
          h("th", { colspan: 2, title: filename }, filename.replace(/^.*\/(site|dist)-packages\//, ""))),
        rows.map(line(filename)));
    element.hidden = !scene.listing.length;
    fill(element, h("table", {}, scene.listing.map(section)));
    const current = element.querySelector("[aria-current=true]");
    if (current && scrolledTo !== String(marked)) {
      const offset = current.offsetTop - element.scrollTop;
      if (offset < 24 || offset > element.clientHeight - 20) element.scrollTop = current.offsetTop - element.clientHeight / 2;
    }
    scrolledTo = String(marked);
  }

  return { element, show };
}

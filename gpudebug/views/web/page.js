// Unpacks the page's data and builds its tabs. Needs page_host.js, segments.js and training.js.

function inflate(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

function createPageTable({ title, columns, rows, ranks, tones, count, calls, sizes, first = -1 }) {
  const readable = columns.map((column, c) => ({ ...column, text: (row) => rows[row][c], rank: (row) => ranks[c][row] }));
  const pager = createPager([...rows.keys()], readable, 25, (row) => tones[row]);
  const absence = h("p.gd-muted", { role: "status" });
  let selected;
  const table = createTable({
    onQuery(query) {
      pager.query(query);
      table.show(pager.page(selected));
    },
  });

  // Of a call's several results, the one that is nearest to the block's size.
  function rowOf(call, nbytes) {
    const distance = (row) => Math.abs(sizes?.[row] - nbytes) || 0;
    return [...calls.keys()].filter((row) => calls[row] === call).sort((a, b) => distance(a) - distance(b))[0] ?? -1;
  }

  function follow(call, nbytes) {
    const isPicked = calls && call !== undefined;
    selected = !isPicked ? first : call >= 0 ? rowOf(call, nbytes) : -1;
    if (selected >= 0) pager.turnTo(selected);
    const why = call >= 0 && count > rows.length ? "It may be among the rows that this page leaves out." : "No call that it lists made that block.";
    fill(absence, isPicked && selected < 0 && `This table has no row for the block that is selected in the timeline. ${why}`);
    table.show(pager.page(selected));
  }

  follow();
  const note = `This page has ${formatCount(rows.length)} of ${formatCount(count, "row")}.`;
  return { title, follow, element: h("div", {}, absence, table.element, count > rows.length && h("p.gd-muted", {}, note)) };
}

function createPageSegments(moments) {
  const state = { moment: Math.max(moments.findIndex(({ name }) => name.endsWith("failure")), 0), line: [] };
  const setter = (name) => (value) => {
    state[name] = value;
    segments.show(moments[state.moment].picture, state.segment, state.line);
  };
  const segments = createSegments({ onSegment: setter("segment"), onLine: setter("line") });
  const options = moments.map(({ name }, value) => h("option", { value, selected: value === state.moment ? "" : null }, name));
  const onchange = (event) => setter("moment")(event.target.value);
  setter("segment")(null);
  return h("div", {}, h("p", {}, h("select.gd-select", { "aria-label": "Moment", onchange }, options)), segments.element);
}

const contents = await inflate("contents").json();
const allBytes = await inflate("buffers").arrayBuffer();
const pieces = contents.offsets.slice(1).map((stop, i) => new DataView(allBytes, contents.offsets[i], stop - contents.offsets[i]));
const data = withBytes(contents, pieces);
const vitals = document.getElementById("vitals").content;
const training = data.training && createTraining();
training?.show(data.training);
const tables = data.tables.map(createPageTable);
const tabs = [
  training && ["Training", training.element],
  data.timelines && ["Timeline", createPageTimeline(data, (...block) => tables.forEach((table) => table.follow(...block)))],
  data.segments.length > 0 && ["Segments", createPageSegments(data.segments)],
  vitals.hasChildNodes() && ["Vitals", h("div.gd-vitals", {}, vitals)],
  ...tables.map((table) => [table.title, table.element]),
].filter(Boolean);
const buttons = tabs.map(([title], index) => h("button", { role: "tab", onclick: () => openTab(index) }, title));

function openTab(chosen) {
  tabs.forEach(([, panel], index) => {
    panel.hidden = index !== chosen;
    buttons[index].setAttribute("aria-selected", index === chosen);
  });
}

openTab(Math.max(tabs.findIndex(([title]) => data.answers.includes(title)), 0));
fill(document.querySelector("main"), (tabs.length > 1 || !data.timelines) && h("div", { role: "tablist" }, buttons), tabs.map(([, panel]) => panel));

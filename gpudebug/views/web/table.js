// Draws the pages that paging.py makes. Needs dom.js.

function createTable({ searchable = true, compact = false, onQuery, onSelect }) {
  let page = null;
  let typing = 0;
  const ask = (change) => onQuery({ ...page.query, search: search.value, number: 0, ...change });
  const search = h("input.gd-search", {
    ...OWNS_KEYS,
    type: "search",
    placeholder: "Search",
    "aria-label": "Search the table",
    oninput() {
      clearTimeout(typing);
      typing = setTimeout(ask, 150);
    },
  });
  const head = h("tr");
  const body = h("tbody");
  const empty = h("div.gd-empty");
  const footer = h("div.gd-pages");
  const grid = h("div.gd-grid", { ...OWNS_KEYS, onkeydown: step }, h("table", {}, h("thead", {}, head), body), empty);
  const bar = h("div.gd-table-bar", {}, searchable && search, footer);

  function pick(position) {
    page = { ...page, selected: position };
    [...body.rows].forEach((row, i) => row.setAttribute("aria-selected", page.positions[i] === position));
    onSelect?.(position);
  }

  function step(event) {
    const down = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const right = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!down && !right) return;
    event.preventDefault();
    event.stopPropagation();
    if (right) return ask({ number: page.query.number + right });
    const next = page.positions[page.positions.indexOf(page.selected) + down];
    if (next !== undefined) pick(next);
  }

  const classes = (column) => column.style.split(" ").filter(Boolean).map((name) => `.gd-${name}`).join("");

  function heading(column) {
    const { sort, descending } = page.query;
    const sorted = sort === column.name;
    const largestFirst = column.style.includes("number");
    // Each click goes on: the natural direction, its reverse, then the original order.
    const next = !sorted
      ? { sort: column.name, descending: largestFirst }
      : { sort: descending === largestFirst ? sort : null, descending: !descending };
    const order = sorted ? (descending ? "descending" : "ascending") : null;
    return h(`th${classes(column)}`, { "aria-sort": order, onclick: () => ask(next) }, column.title);
  }

  function row(cells, i) {
    const position = page.positions[i];
    const cell = (text, c) => h(`td${classes(page.columns[c])}`, { title: text.length > 24 ? text : null }, text);
    const state = { "aria-selected": position === page.selected, "data-tone": page.tones[i] || null };
    return h("tr", { ...state, onclick: () => pick(position) }, cells.map(cell));
  }

  function pages() {
    const { number } = page.query;
    const last = Math.ceil(page.matching / page.page_size) - 1;
    const { first } = page;
    const turn = (label, text, to) =>
      h("button.gd-button", { "aria-label": label, disabled: to === number ? "" : null, onclick: () => ask({ number: to }) }, text);
    const range = last > 0 ? `${formatCount(first + 1)}–${formatCount(first + page.rows.length)} of ` : "";
    const all = page.matching < page.total ? ` (${formatCount(page.total)} in all)` : "";
    return [
      h("span", {}, range + formatCount(page.matching, "row") + all),
      last > 0 && h("span.gd-group", {},
        turn("First page", "«", 0),
        turn("Previous page", "‹", Math.max(number - 1, 0)),
        turn("Next page", "›", Math.min(number + 1, last)),
        turn("Last page", "»", last)),
    ];
  }

  function show(next, emptyText = "Nothing to show.") {
    page = next;
    if (!search.matches(":focus")) search.value = page.query.search;
    fill(head, page.columns.map(heading));
    fill(body, page.rows.map(row));
    fill(footer, pages());
    empty.textContent = page.rows.length ? "" : page.total ? "No row matches the search." : emptyText;
    bar.hidden = page.total <= (searchable && !compact ? 1 : page.page_size) && !page.query.search;
  }

  return { element: h("div.gd-table", {}, grid, bar), show };
}

// Answers the timeline's messages from the data in the page, as a kernel would. Needs timeline.js and page_filters.js.

const MAX_BARS = 250;
const BACKDROP_BARS = 12;
const BLOCK_TYPES = {
  id: Int32Array, alloc_seq: Int32Array, free_seq: Int32Array, alloc_time: Float64Array, free_time: Float64Array,
  nbytes: Float64Array, line: Int32Array, lane: Int32Array, stack: Int32Array, call: Int32Array, address: BigUint64Array,
};

// The counterpart of paging.py. Each column also has `text(row)` and `rank(row)`.
function createPager(rows, columns, pageSize, tone) {
  let query = { search: "", sort: null, descending: false, number: 0 };
  let order = rows;
  let wasTurnedTo = false;
  return {
    query(next) {
      query = next;
      wasTurnedTo = false;
      const words = query.search.toLowerCase().split(/\s+/).filter(Boolean);
      const having = (parts) => rows.filter((row) => parts.every((part) => columns.some((c) => c.text(row).toLowerCase().includes(part))));
      order = words.length > 1 ? having([words.join(" ")]) : [];
      if (!order.length) order = having(words);
      const { rank } = columns.find((column) => column.name === query.sort) ?? {};
      if (rank) order.sort((a, b) => ((rank(a) > rank(b)) - (rank(a) < rank(b))) * (query.descending ? -1 : 1));
    },
    turnTo(row) {
      query.number = Math.floor(Math.max(order.indexOf(row), 0) / pageSize);
      wasTurnedTo = true;
    },
    page(selected) {
      query.number = clamp(query.number, 0, Math.max(Math.ceil(order.length / pageSize) - 1, 0));
      const start = query.number * pageSize;
      const first = wasTurnedTo ? Math.max(Math.min(start, order.length - pageSize), 0) : start;
      const positions = order.slice(first, first + pageSize);
      return {
        columns, positions, selected, query, first,
        rows: positions.map((row) => columns.map((column) => column.text(row))),
        tones: positions.map((row) => tone?.(row)),
        matching: order.length,
        total: rows.length,
        page_size: pageSize,
      };
    },
  };
}

// `onCall` gets the call that made the selected block (-1 for none, undefined with no such block), and its size.
function createPageTimeline(data, onCall) {
  const stacks = unpack(data.stacks, { caller: Int32Array, frame: Int32Array });
  const timed = "time" in Object.values(data.timelines[data.first].stackings)[0].scenes;
  const settings = { scope: data.first, axis: timed ? "time" : "event", least: "" };
  const state = {};
  let scene, overview, blocks, passing, leftOut, listed;

  const isFiltered = () => Boolean(settings.stream || settings.thread || parseBytes(settings.least));
  const rows = () => passing; // largest first
  const sum = (some) => some.reduce((total, row) => total + blocks.nbytes[row], 0);
  const start = (row) => (blocks.alloc_seq[row] < 0 ? scene.extent[0] : blocks[settings.axis === "time" ? "alloc_time" : "alloc_seq"][row]);
  const end = (row) => (blocks.free_seq[row] === NEVER ? Infinity : blocks[settings.axis === "time" ? "free_time" : "free_seq"][row]);
  const line = (row) => data.lines[blocks.line[row]];
  const inside = (row) => data.inside[blocks.stack[row]] ?? "";

  function open(range) {
    const timeline = data.timelines[settings.scope];
    const stacking = timeline.stackings[settings.by] ?? Object.values(timeline.stackings)[0];
    const whole = stacking.scenes[settings.axis];
    const { stream, thread, least } = settings;
    const leastBytes = parseBytes(least);
    const isOfLane = ([ownStream, ownThread] = []) => (!stream || stream === ownStream) && (!thread || thread === ownThread);
    blocks = unpack({ ...timeline.blocks, band: stacking.band }, { ...BLOCK_TYPES, band: Uint8Array });
    passing = [...blocks.id.keys()].filter((row) => blocks.nbytes[row] >= leastBytes && isOfLane(data.lanes[blocks.lane[row]]));
    leftOut = leastBytes > blocks.nbytes.at(-1) ? 0 : timeline.left_out;
    scene = { ...whole, range, settings: { ...whole.settings, stream, thread, least } };
    if (isFiltered()) {
      scene = filteredScene(scene, blocks, passing, start, end);
      if (leftOut) scene.folded = `This filtered chart lacks the ${formatCount(leftOut, "smallest block")}. ${scene.folded}`;
    }
    overview = decodeFrame(scene.overview);
    listed = state.highlighted = null;
  }

  function list(some, span, title, notes, extra) {
    const column = (name, style, rank, format = String) => ({ name, title: name, style, rank, text: (row) => format(rank(row)) });
    const duration = (value) => (value === Infinity ? "still live" : value < 0 ? "" : settings.axis === "time" ? formatDuration(value) : formatCount(Math.floor(value), "event"));
    const since = (row, x) => (blocks.alloc_seq[row] < 0 && x < Infinity ? -1 : Math.max(x - start(row), 0));
    const columns = [
      column("Size", "number", (row) => blocks.nbytes[row], formatBytes),
      extra ? column("Change", "", extra) : column("Age", "number", (row) => since(row, span[0]), duration),
      column("Lifetime", "number", (row) => since(row, end(row)), duration),
      some.some((row) => blocks.line[row]) && column("Made at", "", (row) => line(row)[0]),
      some.some(inside) && column("Inside", "narrow", inside),
      some.some((row) => line(row)[1]) && column("Source", "code wide", (row) => line(row)[1]),
      column("Address", "code muted number", (row) => blocks.address[row], (address) => `0x${address.toString(16)}`),
    ];
    if (leftOut) notes.push(`this page leaves out the ${formatCount(leftOut, "smallest block")}`);
    listed = { span, title, notes, pager: createPager(some, columns.filter(Boolean), 8), row: some[0] };
  }

  // `total` is the chart's height there, if the click has told it.
  function listAlive(x, isAlive, band, total) {
    const alive = rows().filter(isAlive);
    const [known, count] = [formatBytes(sum(alive)), formatCount(alive.length, "block")];
    if (total > sum(alive)) list(alive, [x], `${formatBytes(total)} alive`, [`${known} of it is listed, in ${count}`]);
    else list(alive, [x], `${leftOut && (total === undefined || isFiltered()) ? "At least " : ""}${known} alive in ${count}`, []);
    // As in inspector.py: the largest block of that band, or of the largest band.
    const sums = scene.bands.map((_, each) => sum(alive.filter((row) => blocks.band[row] === each)));
    const wanted = band ?? sums.indexOf(Math.max(...sums));
    choose(alive.find((row) => blocks.band[row] === wanted));
  }

  function choose(row) {
    listed.row = row;
    listed.pager.turnTo(row);
  }

  const handlers = {
    set(change) {
      parseBytes(change.least); // refuse it before it is kept
      Object.assign(settings, "scope" in change && { stream: "", thread: "" }, change);
      open();
    },
    axis({ name, range }) {
      const { x, seq } = decodeFrame(Object.values(data.timelines[settings.scope].stackings)[0].scenes.time.overview);
      const [from, to] = name === "time" ? [seq, x] : [x, seq];
      const converted = range?.map((at) => to[Math.max(from.findLastIndex((each) => each <= at), 0)]);
      if (name === settings.axis) return;
      settings.axis = name;
      open(converted);
    },
    highlight({ key, by }) {
      if (by !== scene.settings.by) handlers.set({ by });
      state.highlighted = key;
    },
    pick({ x, seq, band, total, time_ns }) {
      const byPosition = (row) => start(row) <= x && end(row) > x;
      listAlive(x, seq === undefined ? byPosition : (row) => blocks.alloc_seq[row] <= seq && blocks.free_seq[row] > seq, band, total);
      if (time_ns !== undefined) listed.row = undefined; // a mark stands for a moment, not for a block
    },
    block({ block_id, x }) {
      const row = blocks.id.indexOf(block_id);
      const inside = start(row) <= x && end(row) > x;
      handlers.pick(inside ? { x } : { x: start(row), seq: blocks.alloc_seq[row] });
      choose(row);
    },
    brush([x0, x1]) {
      const made = (row) => blocks.alloc_seq[row] >= 0 && start(row) >= x0 && start(row) <= x1;
      const freed = (row) => end(row) >= x0 && end(row) <= x1;
      const changed = rows().filter((row) => made(row) || freed(row));
      const [gained, lost] = [made, freed].map((test) => changed.filter(test));
      const net = sum(gained) - sum(lost);
      const note = (some, verb) => `${formatBytes(sum(some))} ${verb} in ${formatCount(some.length, "block")}`;
      const change = (row) => (made(row) && freed(row) ? "both" : made(row) ? "allocated" : "freed");
      list(changed, [x0, x1], `${net > 0 ? "+" : ""}${formatBytes(net)} net${leftOut ? " in the listed blocks" : ""}`, [note(gained, "allocated"), note(lost, "freed")], change);
    },
    clear: () => (listed = null),
    query: (query) => listed.pager.query(query),
    row: (row) => (listed.row = row),
  };

  function show() {
    const row = listed?.row;
    const stack = [];
    for (let id = blocks.stack[row]; id >= 0; id = stacks.caller[id]) stack.push(data.frames[stacks.frame[id]]);
    const selection = listed && { ...listed, page: listed.pager.page(row), block_id: blocks.id[row], stack, inside: inside(row) };
    timeline.show(scene, { ...state, selection, marked: row === undefined ? null : line(row).slice(2) });
    onCall(blocks.call[row], blocks.nbytes[row]);
  }

  function send(message) {
    if (!message.query) timeline.notify(""); // a search is sent late
    try {
      for (const [name, argument] of Object.entries(message)) handlers[name](argument);
    } catch (error) {
      timeline.notify(error.message);
    }
    show();
  }

  // The overview is as sharp as this page gets; only the bars depend on the range.
  async function fetchFrame({ x0, x1 }) {
    const inRange = rows().filter((row) => start(row) <= x1 && end(row) >= x0);
    const throughout = (row) => start(row) < x0 && end(row) > x1;
    const drawn = [...inRange.filter((row) => !throughout(row)), ...inRange.filter(throughout).slice(0, BACKDROP_BARS)];
    const field = (name) => drawn.map((row) => blocks[name][row]);
    const bars = { id: field("id"), nbytes: field("nbytes"), band: field("band"), x0: drawn.map(start), x1: drawn.map(end) };
    return { ...overview, bars: drawn.length <= MAX_BARS ? bars : null };
  }

  const timeline = createTimeline({ memory: {}, send, fetchFrame });
  open();
  show();
  return timeline.element;
}

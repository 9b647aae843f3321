// Draws the picture that segment_map.py makes. Needs dom.js.

const SEGMENTS_HINT = "Each box is a segment, all on one scale. Point at a block for its size and line.";

function createSegments({ onSegment, onLine }) {
  const summary = h("div");
  const boxes = h("div.gd-segments");
  const pointed = h("div.gd-muted.gd-pointed", {}, SEGMENTS_HINT);
  const legend = h("div.gd-segment-legend");

  function show(picture, segmentId, line) {
    const isPicked = (entry) => String(entry.line) === String(line);
    const anyPicked = picture.legend.some(isPicked);
    const faded = (entry) => (anyPicked && !isPicked(entry) ? ".gd-faded" : "");
    const block = ([left, width, key, text]) =>
      h(`div.gd-block${faded(picture.legend[key])}`, {
        style: `left:${left}%;width:${width}%;--colour:${picture.legend[key].colour}`,
        "data-text": text,
      });
    const box = (segment) =>
      h("div.gd-segment", {
        style: `width:calc(${segment.width}% - 3px)`,
        "data-text": segment.text,
        "aria-selected": String(segment.id === segmentId),
        onclick: () => onSegment(segment.id),
      }, segment.pieces.map(block));
    const key = (entry) =>
      h(`button${faded(entry)}`, {
        disabled: entry.line ? null : "",
        onclick: () => onLine(isPicked(entry) ? [] : entry.line),
      }, h("i", { style: `background:${entry.colour}` }), entry.label, h("span.gd-muted", {}, entry.size));
    const free = h("button", { disabled: "" }, h("i.gd-hatched"), "free");
    const pale = anyPicked && picture.legend.some((entry) => entry.size && !isPicked(entry)) &&
      h("span.gd-muted", {}, "Pale blocks are in use too, from other lines than the picked one.");
    fill(summary, picture.summary);
    fill(boxes, picture.segments.map(box));
    fill(legend, picture.legend.filter((entry) => entry.size).map(key), picture.segments.length > 0 && free, pale);
  }

  boxes.addEventListener("mouseover", ({ target }) => {
    const texts = [target, target.parentElement].map((element) => element.dataset.text);
    fill(pointed, texts.filter(Boolean).join(" · ") || SEGMENTS_HINT);
  });
  boxes.addEventListener("mouseleave", () => fill(pointed, SEGMENTS_HINT));
  return { element: h("div", {}, summary, boxes, legend, pointed), show };
}

// Needs dom.js.

const HINT = "Each box is a segment, all on one scale. Point at a block for its size and line.";

export default {
  render({ model, el }) {
    const summary = h("div");
    const boxes = h("div.gd-segments");
    const pointed = h("div.gd-muted.gd-pointed", {}, HINT);
    const legend = h("div.gd-segment-legend");
    const set = (name, value) => {
      model.set(name, value);
      model.save_changes();
    };
    const isPicked = (entry) => String(entry.line) === String(model.get("line"));

    function draw() {
      const picture = model.get("picture");
      const anyPicked = picture.legend.some(isPicked);
      const faded = (entry) => (anyPicked && !isPicked(entry) ? ".gd-faded" : "");
      const block = ([left, width, key, text]) =>
        h(`div.gd-block${faded(picture.legend[key])}`, {
          style: `left:${left}%;width:${width}%;background:${picture.legend[key].colour}`,
          "data-text": text,
        });
      const box = (segment) =>
        h("div.gd-segment", {
          style: `width:calc(${segment.width}% - 3px)`,
          "data-text": segment.text,
          "aria-selected": String(segment.id === model.get("segment_id")),
          onclick: () => set("segment_id", segment.id),
        }, segment.pieces.map(block));
      const key = (entry) =>
        h(`button${faded(entry)}`, {
          disabled: entry.line ? null : "",
          onclick: () => set("line", isPicked(entry) ? [] : entry.line),
        }, h("i", { style: `background:${entry.colour}` }), entry.label, h("span.gd-muted", {}, entry.size));
      fill(summary, picture.summary);
      fill(boxes, picture.segments.map(box));
      fill(legend, picture.legend.filter((entry) => entry.size).map(key));
    }

    boxes.addEventListener("mouseover", ({ target }) => {
      const texts = [target, target.parentElement].map((element) => element.dataset.text);
      fill(pointed, texts.filter(Boolean).join(" · ") || HINT);
    });
    boxes.addEventListener("mouseleave", () => fill(pointed, HINT));
    for (const name of ["picture", "segment_id", "line"]) model.on(`change:${name}`, draw);
    el.classList.add("gd");
    el.append(summary, boxes, legend, pointed);
    draw();
  },
};

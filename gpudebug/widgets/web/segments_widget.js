// Needs segments.js.

export default {
  render({ model, el }) {
    const setter = (name) => (value) => {
      model.set(name, value);
      model.save_changes();
    };
    const segments = createSegments({ onSegment: setter("segment_id"), onLine: setter("line") });
    const names = ["picture", "segment_id", "line"];
    const draw = () => segments.show(...names.map((name) => model.get(name)));
    for (const name of names) model.on(`change:${name}`, draw);
    el.classList.add("gd");
    el.append(segments.element);
    draw();
  },
};

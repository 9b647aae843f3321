// Needs table.js.

export default {
  render({ model, el }) {
    const table = createTable({
      searchable: model.get("searchable"),
      onQuery: (query) => model.send({ query }),
      onSelect: (position) => model.send({ select: position }),
    });
    const draw = () => table.show(model.get("page"), model.get("empty_text"));
    model.on("change:page", draw);
    model.on("change:empty_text", draw);
    el.classList.add("gd");
    el.append(table.element);
    draw();
  },
};

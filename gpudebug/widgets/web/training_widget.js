// Needs training.js.

export default () => {
  const memory = {}; // shared by this model's views, so that the reader's choices survive a cell's end
  return {
    render({ model, el }) {
      const ended = new AbortController();
      const training = createTraining({ memory, send: (message) => model.send(message), signal: ended.signal });
      const show = () => training.show(model.get("scene"));
      model.on("change:scene", show);
      el.classList.add("gd");
      el.append(training.element);
      show();
      return () => ended.abort();
    },
  };
};

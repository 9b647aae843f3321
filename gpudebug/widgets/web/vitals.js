// Needs dom.js and kernel.js. The cards come drawn and escaped from the kernel, which draws saved outputs too.
function render({ model, el }) {
  const status = h("span.gd-muted");
  const stop = h("button.gd-button", {
    onclick() {
      model.send({ stop: true });
      // An idle kernel has removed the panel by then.
      setTimeout(() => Object.assign(stop, { disabled: true, textContent: "Stops when the running cell has ended" }), 1000);
    },
  }, "Stop");
  const cards = h("div", {
    onpointerdown(event) {
      const box = event.target.closest("svg")?.getBoundingClientRect();
      if (box) model.send({ picked: (event.clientX - box.left) / box.width });
    },
  });
  const draw = () => {
    cards.innerHTML = model.get("cards");
    status.textContent = model.get("status");
    stop.hidden = !model.get("stoppable");
  };
  model.on("change:cards", draw);
  model.on("change:status", draw);
  draw();
  el.append(h("div.gd.gd-vitals", {}, h("div.gd-vitals-bar", {}, status, stop), cards));
  model.send({ views: 1 });
  const ended = new AbortController();
  whenKernelGoes(model, () => {
    stop.hidden = true;
    if (model.get("status")) status.textContent = "The kernel is gone. These are its last values.";
  }, ended.signal);
  return () => {
    ended.abort();
    model.send({ views: -1 });
  };
}

export default { render };

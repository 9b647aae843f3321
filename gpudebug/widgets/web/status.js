// Says when the kernel is gone, or is not answering a click. Needs kernel.js.

const PATIENCE_MS = 1000;
const WAITING = "Waiting for the running cell: Jupyter passes on what you do here when the cell has ended.";
const GONE = "The kernel is gone, so this panel no longer answers. After a crash, %gpu_recover opens what was recorded.";

export default {
  render({ model, el }) {
    const ended = new AbortController();
    const app = () => el.closest(".gd-app");
    let timer, isGone;
    el.classList.add("gd-status");
    el.setAttribute("role", "status");

    // Every widget's messages wait in one queue, so an answer to ours shows that the kernel is listening.
    function ask({ type, target }) {
      const answersItself = type !== "gd-asked" && target.closest?.(".gd-timeline, .gd-training, .lm-TabBar");
      if (isGone || timer || answersItself || !app()?.contains(target)) return;
      timer = setTimeout(() => (el.textContent = WAITING), PATIENCE_MS);
      model.send({});
    }

    function settle(text) {
      timer = clearTimeout(timer);
      el.textContent = text;
    }

    for (const type of ["gd-asked", "click", "input"]) document.addEventListener(type, ask, { capture: true, signal: ended.signal });
    model.on("msg:custom", () => settle(""));
    whenKernelGoes(model, () => {
      isGone = true;
      settle(GONE);
      app()?.classList.add("gd-gone");
    }, ended.signal);
    return () => ended.abort();
  },
};

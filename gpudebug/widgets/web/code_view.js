// Needs dom.js.

export default {
  render({ model, el }) {
    const pane = h("div.gd-listing.gd-code", { "aria-label": "Replay code", tabindex: 0 });

    function select(call) {
      model.set("selected", call);
      model.save_changes();
    }

    function drawLine({ call, tokens }) {
      const parts = tokens.map(([style, text]) => (style ? h(`span.gd-${style}`, {}, text) : text));
      const attributes = call == null ? {} : { "data-call": call, onclick: () => select(call) };
      return h("div.gd-line", attributes, parts);
    }

    function more(count, noun, turn) {
      const onclick = () => model.send({ turn });
      return count > 0 && h("button.gd-button", { onclick }, formatCount(count, noun));
    }

    // Scrolls the pane alone: scrollIntoView would move the notebook too.
    function mark() {
      for (const line of pane.querySelectorAll("[aria-current]")) line.removeAttribute("aria-current");
      const lines = pane.querySelectorAll(`[data-call="${model.get("selected")}"]`);
      for (const line of lines) line.setAttribute("aria-current", "true");
      const top = lines[0]?.offsetTop - pane.scrollTop;
      if (top < 0 || top > pane.clientHeight - 20) pane.scrollTop += top - pane.clientHeight / 2;
    }

    let shownBefore = 0;
    function draw() {
      const { before, after, lines } = model.get("window");
      const scrolled = pane.scrollTop;
      fill(pane, more(before, "earlier line", -1), lines.map(drawLine), more(after, "later line", 1));
      if (before === shownBefore) pane.scrollTop = scrolled;
      else pane.scrollTop = before < shownBefore ? pane.scrollHeight : 0;
      if (before !== shownBefore || !scrolled) mark();
      shownBefore = before;
    }

    model.on("change:window", draw);
    model.on("change:selected", mark);
    el.classList.add("gd", "gd-code-view");
    el.append(pane);
    draw();
    // A tab that is not showing has no height to scroll in.
    const sized = new ResizeObserver(mark);
    sized.observe(pane);
    return () => sized.disconnect();
  },
};

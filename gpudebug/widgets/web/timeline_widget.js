// Needs timeline.js.

export default () => {
  const memory = {}; // shared by this model's views, so that the zoom survives a cell's end
  return {
    render({ model, el }) {
      const ended = new AbortController();
      const replies = new Map();
      let notice = "";

      function send(message) {
        // A live chart also asks for sharper frames by itself, and nobody waits for those.
        if (!message.frame || memory.range) el.dispatchEvent(new Event("gd-asked", { bubbles: true }));
        model.send(message);
      }

      function fetchFrame(frame) {
        const request = Math.random().toString(36);
        send({ frame, request });
        return new Promise((resolve) => replies.set(request, resolve));
      }

      function receive(message, buffers) {
        notice = message.notice ?? notice;
        timeline.notify(notice);
        replies.get(message.request)?.(message.frame && decodeFrame(withBytes(message.frame, buffers)));
        replies.delete(message.request);
      }

      const timeline = createTimeline({ memory, send, fetchFrame, signal: ended.signal });
      const show = () => timeline.show(model.get("scene"), model.get("state"));
      model.on("change:scene", show);
      model.on("change:state", show);
      model.on("msg:custom", receive);
      el.classList.add("gd");
      el.append(timeline.element);
      show();
      return () => ended.abort();
    },
  };
};

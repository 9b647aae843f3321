// Calls `onGone` once the kernel that made this model has restarted, died or been shut down.
function whenKernelGoes(model, onGone, signal) {
  const kernel = model.widget_manager?.kernel; // JupyterLab and Notebook tell; others may not
  const check = (_, status) => ["restarting", "autorestarting", "dead"].includes(status) && onGone();
  const gone = () => onGone();
  kernel?.statusChanged.connect(check);
  kernel?.disposed.connect(gone);
  signal.addEventListener("abort", () => {
    kernel?.statusChanged.disconnect(check);
    kernel?.disposed.disconnect(gone);
  });
}

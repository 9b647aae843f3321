"""A real JupyterLab on 127.0.0.1, driven by headless Chromium."""

import ast
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
NOTEBOOK = "test.ipynb"
TIMEOUT_S = 90
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none", "kernelShutdown": False},
    "docmanager-extension/plugin": {"autosave": False},
    "cell-toolbar-extension/plugin": {"showToolbar": False},
}
PANEL = "const panel = jupyterapp.shell.currentWidget, notebook = panel.content;"


@contextmanager
def chromium():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    expect.set_options(timeout=TIMEOUT_S * 1000 / 3)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        yield browser
        browser.close()


@contextmanager
def start(browser, folder, scale=1):
    for name, values in SETTINGS.items():
        path = folder / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    kernelspec = {"name": "python3", "display_name": "Python 3"}
    (folder / "work").mkdir()
    notebook = nbformat.v4.new_notebook(metadata={"kernelspec": kernelspec})
    nbformat.write(notebook, folder / "work" / NOTEBOOK)
    private = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
        "GPUDEBUG_CACHE_DIR": "cache",
    }
    environment = os.environ | {name: str(folder / part) for name, part in private.items()}
    environment |= {"JUPYTER_TOKEN": secrets.token_hex(16), "PYTHONPATH": str(ROOT)}
    command = [
        *[sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"],
        f"--port={20000 + secrets.randbelow(10000)}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        "--ServerApp.jpserver_extensions=jupyterlab=True",
    ]
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder / "work", env=environment, stderr=log)
    try:
        url = _wait_for_url(server, folder)
        size = {"width": 1200, "height": 1400}
        with browser.new_context(viewport=size, device_scale_factor=scale) as context:
            lab = Lab(context.new_page(), folder / "work", url)
            lab.open(f"{url}doc/tree/{NOTEBOOK}?token={environment['JUPYTER_TOKEN']}")
            yield lab
    finally:
        server.terminate()
        try:
            server.wait(TIMEOUT_S / 3)
        finally:
            server.kill()


def _wait_for_url(server, folder):
    deadline = time.monotonic() + TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        if "is running at" in (folder / "server.log").read_text():
            return json.loads(next((folder / "runtime").glob("jpserver-*.json")).read_text())["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(folder / 'server.log').read_text()}")


class Lab:
    """`page` is Playwright's, and `folder` is the kernel's working directory."""

    def __init__(self, page, folder, url):
        self.page, self.folder = page, folder
        self.script_errors, self.outside_requests = [], []
        self._url = url
        page.set_default_timeout(TIMEOUT_S * 1000)
        page.on("pageerror", self._note_error)
        page.on("request", self._note_request)

    def open(self, url=None):
        self.page.goto(url or self.page.url)
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
            "?.connectionStatus === 'connected' && !document.querySelector('#jupyterlab-splash')"
        )
        self._script("jupyterapp.shell.collapseLeft(); await panel.sessionContext.ready")

    def reset(self):
        self._script("await panel.sessionContext.session.kernel.interrupt()")
        self._script(
            "const cells = notebook.model.sharedModel; cells.deleteCellRange(0, cells.cells.length)"
        )
        self.execute("%reset -f\n%load_ext gpudebug")
        self.page.set_viewport_size({"width": 1200, "height": 1400})
        self.set_theme("Light")
        self.script_errors.clear()

    def run(self, code, wait=True):
        """Runs `code` in a new cell, and returns the locator of that cell's outputs."""
        index = self._script(
            """const cells = notebook.model.sharedModel, index = cells.cells.length;
            const metadata = {trusted: true};
            cells.insertCell(index, {cell_type: 'code', source: argument, metadata});
            return index""",
            code,
        )
        self.rerun(index, wait)
        return self.output(index)

    def rerun(self, index=-1, wait=True):
        self._script(
            """const cell = notebook.widgets.at(argument);
            await cell.ready;
            notebook.activeCellIndex = notebook.widgets.indexOf(cell);
            notebook.deselectAll();
            window.cellDone = jupyterapp.commands.execute('notebook:run-cell')""",
            index,
        )
        if wait:
            self.wait()

    def wait(self):
        """Until the cell that was started last has ended."""
        self.page.evaluate("async () => { await window.cellDone }")

    def output(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea").first

    def execute(self, code, expression="None"):
        """Runs `code` in no cell, and returns the literal value of `expression` after it."""
        reply = self._script(
            """const [code, value] = argument, kernel = panel.sessionContext.session.kernel;
            const request = {code, silent: true, user_expressions: {value}};
            return (await kernel.requestExecute(request).done).content""",
            [code, f"repr({expression})"],
        )
        reply = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", [reply["status"]]))
        return ast.literal_eval(ast.literal_eval(reply["data"]["text/plain"]))

    def eval(self, expression):
        return self.execute("", expression)

    def wait_until(self, expression):
        """For what a click sets in the kernel, which may handle it after a later request."""
        deadline = time.monotonic() + TIMEOUT_S / 3
        while not self.eval(f"bool({expression})"):
            assert time.monotonic() < deadline, f"still false: {expression}"
            time.sleep(0.05)

    def open_tab(self, output, title):
        output.get_by_role("tab", name=title).click()

    def set_theme(self, name):
        """`name` is "Light" or "Dark"."""
        theme = f"JupyterLab {name}"
        if self.page.evaluate("document.body.dataset.jpThemeName") != theme:
            self._script(
                "await jupyterapp.commands.execute('apputils:change-theme', {theme: argument})",
                theme,
            )
            expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
            expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def screenshot(self, name, locator=None):
        """Writes NAME.png to the folder that GPUDEBUG_SCREENSHOTS names, if it is set."""
        if folder := os.environ.get("GPUDEBUG_SCREENSHOTS"):
            (locator or self.page).screenshot(path=Path(folder) / f"{name}.png")

    def save(self):
        self._script("await panel.context.save()")
        return self.folder / NOTEBOOK

    def reopen(self):
        """Saves the notebook, and opens it again with a new kernel."""
        self.save()
        self._script("await panel.sessionContext.shutdown()")
        self.open()

    def _script(self, body, argument=None):
        return self.page.evaluate(f"async (argument) => {{ {PANEL} {body} }}", argument)

    def _note_error(self, error):
        if "blob:" in (error.stack or ""):  # where anywidget loads our scripts from
            self.script_errors.append(error.stack)

    def _note_request(self, request):
        if not request.url.startswith((self._url, "blob:", "data:")):
            self.outside_requests.append(request.url)

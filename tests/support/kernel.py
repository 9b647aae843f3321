"""A real ipykernel in its own process."""

import ast
import os
import re
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

ROOT = Path(__file__).parents[2]
TIMEOUT_S = 180
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Reply:
    status: str = ""
    count: int = 0
    stdout: str = ""
    stderr: str = ""
    result: str | None = None  # the text of Out[n]
    displays: list = field(default_factory=list)  # MIME bundles
    error: str | None = None  # "ValueError: boom"
    traceback: str = ""
    coloured_traceback: str = ""
    kinds: list = field(default_factory=list)  # message types, in order

    @property
    def text(self):
        """All that a front end with only text would show, less a traceback."""
        shown = [bundle.get("text/plain", "") for bundle in self.displays]
        return "\n".join(filter(None, [self.stdout, self.result, *shown, self.stderr]))


class _PlainScalars(ast.NodeTransformer):
    """np.int64(3) -> 3"""

    def visit_Call(self, node):
        return node.args[0] if ast.unparse(node.func).startswith("np.") else node

    def visit_Attribute(self, node):
        return ast.Constant({"True_": True, "False_": False}[node.attr])


class Kernel:
    def __init__(self, env=None, cwd=None, load=True):
        self._home = tempfile.TemporaryDirectory(prefix="gpudebug-kernel-")
        home = Path(self._home.name)
        self.cwd = Path(cwd or home)
        python = os.environ.get("GPUDEBUG_TEST_KERNEL_PYTHON", sys.executable)
        self.manager = KernelManager(transport="ipc", ip=str(home / "k"))
        self.manager._kernel_spec = KernelSpec(
            argv=[python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        )
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        own = {"IPYTHONDIR": str(home / "ipython"), "PYTHONPATH": paths}
        self.manager.start_kernel(env={**os.environ, **own, **(env or {})}, cwd=str(self.cwd))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT_S)
        if load:
            self.ok("%load_ext gpudebug")

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def send(self, code, cell_id=None, **options):
        """Starts a cell. `collect` waits for it."""
        content = {
            **{"code": code, "silent": False, "store_history": True, "user_expressions": {}},
            **{"allow_stdin": False, "stop_on_error": False, **options},
        }
        metadata = {"cellId": cell_id} if cell_id else {}
        message = self.client.session.msg("execute_request", content, metadata=metadata)
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def collect(self, message_id, until=None):
        """With `until`, returns as soon as the cell has printed that text."""
        reply, shown_as = Reply(), {}
        while until is None or until not in reply.stdout:
            message = self.client.get_iopub_msg(timeout=TIMEOUT_S)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != message_id:
                continue
            reply.kinds.append(kind)
            display_id = content.get("transient", {}).get("display_id")
            if kind == "stream":
                setattr(reply, content["name"], getattr(reply, content["name"]) + content["text"])
            elif kind == "execute_result":
                reply.result = content["data"]["text/plain"]
            elif kind == "display_data":
                shown_as[display_id] = len(reply.displays)
                reply.displays.append(content["data"])
            elif kind == "update_display_data" and display_id in shown_as:
                reply.displays[shown_as[display_id]] = content["data"]
            elif kind == "error":
                reply.coloured_traceback = "\n".join(content["traceback"])
                reply.traceback = _COLOURS.sub("", reply.coloured_traceback)
            elif kind == "status" and content["execution_state"] == "idle":
                content = self._shell_reply(message_id)
                reply.status, reply.count = content["status"], content.get("execution_count")
                if reply.status == "error":
                    reply.error = f"{content.get('ename')}: {content.get('evalue')}"
                break
        return reply

    def run(self, code, cell_id=None, **options):
        return self.collect(self.send(code, cell_id, **options))

    def ok(self, code, cell_id=None, **options):
        reply = self.run(code, cell_id, **options)
        assert reply.status == "ok", reply.traceback or reply.error
        return reply

    def eval(self, expression):
        """The value of an expression whose repr is a literal. It leaves no history."""
        reply = self.ok(f"print(repr({expression}))", store_history=False)
        return ast.literal_eval(_PlainScalars().visit(ast.parse(reply.stdout.strip(), mode="eval")))

    def reset(self):
        """No variables, history, saved traceback or warning filters."""
        self.ok(
            # The collection inside %reset comes too early to help, so it is given nothing to do.
            "__import__('gc').freeze()\n%reset -f\n__import__('gc').unfreeze()\n"
            "__import__('warnings').filters[:] = get_ipython().meta.setdefault("
            "'filters', list(__import__('warnings').filters))\n"
            "(lambda sys, shell: ("
            "[vars(sys).pop(f'last_{x}', None) for x in ('type', 'value', 'traceback', 'exc')], "
            "setattr(shell.InteractiveTB, 'tb', None), __import__('gc').collect(), None"
            ")[-1])(__import__('sys'), get_ipython())",
            store_history=False,
        )

    def interrupt(self):
        self.manager.interrupt_kernel()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._home.cleanup()

    def _shell_reply(self, message_id):
        while True:
            message = self.client.get_shell_msg(timeout=TIMEOUT_S)
            if message["parent_header"].get("msg_id") == message_id:
                return message["content"]

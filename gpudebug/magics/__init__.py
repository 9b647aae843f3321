"""The IPython extension."""

from typing import Any

from gpudebug.magics.cell import TraceMagics
from gpudebug.magics.memory import MemoryMagics
from gpudebug.magics.recovery import RecoveryMagics, remind
from gpudebug.magics.replay import ReplayMagics
from gpudebug.magics.vitals import VitalsMagics, stop_panel


def load_ipython_extension(shell: Any) -> None:
    """Adds the magics. IPython calls this for `%load_ext gpudebug`."""
    unload_ipython_extension(shell)
    magics = TraceMagics(shell)
    shell.register_magics(magics, MemoryMagics, RecoveryMagics, ReplayMagics, VitalsMagics)
    magics.install()
    remind()


def unload_ipython_extension(shell: Any) -> None:
    """Removes the magics. IPython calls this for `%unload_ext gpudebug`."""
    manager = shell.magics_manager
    for name, magics in list(manager.registry.items()):
        if type(magics).__module__.startswith(f"{__name__}."):
            del manager.registry[name]
            for kind, functions in magics.magics.items():
                for magic in functions:
                    manager.magics[kind].pop(magic, None)
            if isinstance(magics, TraceMagics):
                magics.uninstall()
    stop_panel()

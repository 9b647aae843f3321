"""Records the workers of the Dask client in the options, or says that a cluster went unseen."""

import sys
from typing import TYPE_CHECKING, Any

from gpudebug.capture.probe import Probe
from gpudebug.errors import UsageError
from gpudebug.store.tables.cluster import WORKERS_NOT_TRACED

if TYPE_CHECKING:
    from gpudebug.capture.cluster.collector import Collector
    from gpudebug.capture.cluster.shipped_code import ShippedCode


class DaskProbe(Probe):
    _collector: "Collector | None" = None
    _shipped: "ShippedCode | None" = None

    def start(self) -> None:
        client = self.session.options.dask
        if client is None:
            self._note_untraced()
            return
        _check(client)
        from gpudebug.capture.cluster.collector import Collector
        from gpudebug.capture.cluster.shipped_code import ShippedCode

        self._collector = Collector(self.session, client)
        try:
            client.sync(self._collector.start)
        except UsageError:
            self._release("the recording was cancelled")
            raise
        self._shipped = ShippedCode(self.session)

    def poll(self) -> None:
        if self.session.options.dask is None:
            self._note_untraced()

    def stop(self, error: BaseException | None) -> None:
        self.poll()
        if self._shipped:
            self._shipped.close()
        if not self._collector:
            return
        client, reason = self.session.options.dask, "collecting it was interrupted"
        try:
            if client.status != "running":
                reason = "the Dask client was closed first"
            else:
                client.sync(self._collector.finish)
                reason = ""
        except OSError as failure:
            reason = f"the Dask scheduler did not answer ({str(failure) or 'timed out'})"
        finally:
            self._release(reason)

    def _release(self, reason: str) -> None:
        collector, self._collector = self._collector, None
        client = self.session.options.dask
        assert collector
        try:
            if client.status == "running":
                client.sync(collector.unregister)
        finally:
            collector.close(reason)

    def _note_untraced(self) -> None:
        if not self.session.meta.get("dask_worker") and any(map(_has_own_processes, _clients())):
            self.session.note("unseen", WORKERS_NOT_TRACED)


def _client_class() -> Any:
    return getattr(sys.modules.get("distributed.client"), "Client", None)


def _clients() -> list[Any]:
    """Dask has no public list of them, and its default client is only one."""
    return list(getattr(_client_class(), "_instances", ()))


def _has_own_processes(client: Any) -> bool:
    address = getattr(getattr(client, "scheduler", None), "address", "")
    threads = not getattr(getattr(client, "cluster", None), "processes", True)
    running = getattr(client, "status", "") == "running"
    return running and not (threads or address.startswith("inproc"))


def _check(client: Any) -> None:
    kind = _client_class()
    if kind is None or not isinstance(client, kind):
        raise UsageError(
            f"--dask (dask=) needs a distributed.Client, not a {type(client).__name__}. "
            "Make one with client = distributed.Client(cluster)."
        )
    if client.status != "running":
        raise UsageError(f"The Dask client is {client.status}. Connect a new one, and pass that.")
    if client.asynchronous:
        raise UsageError(
            "An asynchronous Dask client cannot be traced: starting and stopping would block its "
            "event loop. Pass a client made without asynchronous=True."
        )

"""The two plugins that are sent to the cluster.

Their classes are local, so they are pickled by value, and they refer to nothing of this module's.
A worker or scheduler without gpudebug could not even unpickle them otherwise, and a worker that
cannot unpickle a plugin fails to start.
"""

from typing import Any


def worker_plugin(token: str, topic: str, version: str, options: dict[str, Any]) -> Any:
    """A plugin that handles the operation `token`, and sends its events under `topic`."""
    from distributed import WorkerPlugin

    class Recorder(WorkerPlugin):  # type: ignore[misc]
        name = token
        agent: Any = None

        def setup(self, worker: Any) -> None:
            try:
                import gpudebug

                if gpudebug.__version__ != version:
                    raise ImportError(f"it has gpudebug {gpudebug.__version__}")
                from gpudebug.capture.cluster.agent import Agent

                self.agent = Agent(worker, token, topic, options)
                worker.handlers[token] = self.agent.handle
            except Exception as error:
                refusal = {
                    "token": token,
                    "name": str(worker.name),
                    "refusal": str(error),
                    "missing": isinstance(error, ImportError),
                }
                worker.handlers[token] = lambda **request: refusal
                worker.log_event(topic, refusal)

        async def teardown(self, worker: Any) -> None:
            try:
                if self.agent:
                    await self.agent.close()
            finally:
                worker.handlers.pop(token, None)

    return Recorder()


def scheduler_plugin(token: str, client_id: str) -> Any:
    """Stops the workers' recording if the client dies, so that it does not go on for good."""
    from distributed import SchedulerPlugin

    class Watchdog(SchedulerPlugin):  # type: ignore[misc]
        name = token

        def remove_client(self, scheduler: Any, client: str) -> None:
            if client == client_id:
                scheduler.remove_plugin(token)
                if token in scheduler.worker_plugins:
                    scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, token)

    return Watchdog()

"""Tags a worker's allocations with the prefix of the task that makes them."""

import threading
from typing import Any

from gpudebug.capture import _recorder
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.store.cluster import TASK_TAGS


class TaskTagger(dict[int, Any]):
    """Stands in for `Worker.active_threads`, which a task's own thread sets and clears around it.

    A plugin's `transition` would not do: it runs on the event loop, and knows of no thread.
    """

    def __init__(self, worker: Any) -> None:
        from dask.utils import key_split

        super().__init__()
        self._prefix_of = key_split
        self._worker, self._replaced = worker, worker.active_threads
        self._tags: dict[str, int] = {}
        self._sessions: list[SessionWriter] = []
        self._lock = threading.Lock()

    @classmethod
    def attach(cls, worker: Any, session: SessionWriter) -> "TaskTagger":
        """A thread has one tag, so recordings that overlap share a tagger."""
        tagger = worker.active_threads if isinstance(worker.active_threads, cls) else cls(worker)
        with tagger._lock:
            tagger._sessions.append(session)
            for task, tag in tagger._tags.items():
                session.append(TASK_TAGS, tag=tag, task=task)
        worker.active_threads = tagger
        return tagger

    def detach(self, session: SessionWriter) -> None:
        with self._lock:
            self._sessions.remove(session)
            if not self._sessions and self._worker.active_threads is self:
                self._worker.active_threads = self._replaced

    def __setitem__(self, thread: int, key: Any) -> None:
        super().__setitem__(thread, key)
        task = self._prefix_of(key)
        with self._lock:
            if task not in self._tags:
                self._tags[task] = len(self._tags)
                for session in self._sessions:
                    session.append(TASK_TAGS, tag=self._tags[task], task=task)
        _recorder.set_call(self._tags[task])

    def __delitem__(self, thread: int) -> None:
        _recorder.set_call(-1)
        super().__delitem__(thread)

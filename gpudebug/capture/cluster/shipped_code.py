"""Notes where the functions that are sent to workers were written.

A worker cannot tell: it has no cells, and cloudpickle drops the file name on the way.
"""

from types import CodeType
from typing import Any

from gpudebug.capture.session_writer import SessionWriter
from gpudebug.store.cluster import NO_FILE, SHIPPED_LINES
from gpudebug.store.filenames import is_user_file


class ShippedCode:
    """Notes the source file of each function that is pickled.

    It does not change the pickles, so the keys that Dask derives from them stay the same.
    """

    def __init__(self, session: SessionWriter) -> None:
        import cloudpickle

        self._session: SessionWriter | None = session
        self._seen: set[tuple[str, str, int]] = set()
        self._reducers = cloudpickle.CloudPickler.dispatch_table
        self._replaced = self._reducers[CodeType]
        self._reducers[CodeType] = self

    def __call__(self, code: CodeType) -> Any:
        identity = (code.co_filename, code.co_qualname, code.co_firstlineno)
        is_new = identity not in self._seen and code.co_filename != NO_FILE
        if is_new and (session := self._session):
            self._seen.add(identity)
            with session.guard("Noting a function sent to Dask"):
                place = {
                    "path": code.co_filename,
                    "filename": session.sources.display_name(code.co_filename),
                    "user": is_user_file(code.co_filename),
                }
                for lineno in {lineno for _, _, lineno in code.co_lines() if lineno}:
                    session.append(SHIPPED_LINES, function=code.co_qualname, lineno=lineno, **place)
        return self._replaced(code)

    def close(self) -> None:
        self._session = None
        while isinstance(top := self._reducers[CodeType], ShippedCode) and not top._session:
            self._reducers[CodeType] = top._replaced

"""Registries name their entries as `module:attribute`, so that only those in use are imported."""

import pkgutil
from collections.abc import Iterable, Iterator
from typing import Any


def resolve(name: str) -> Any:
    return pkgutil.resolve_name(f"gpudebug.{name}")


def resolve_all(names: Iterable[str]) -> Iterator[Any]:
    for name in names:
        try:
            yield resolve(name)
        except Exception as error:  # TEMPORARY, while registered modules are being written
            if not (isinstance(error, ModuleNotFoundError) and "gpudebug" in str(error)):
                import sys

                print(f"plugin {name} is broken: {error!r}", file=sys.stderr)

"""Registries name their entries as `module:attribute`, so that only those in use are imported."""

import pkgutil
from collections.abc import Iterable, Iterator
from typing import Any


def resolve(name: str) -> Any:
    return pkgutil.resolve_name(f"gpudebug.{name}")


def resolve_all(names: Iterable[str]) -> Iterator[Any]:
    return map(resolve, names)

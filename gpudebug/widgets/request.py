"""What the front end asked the kernel to run."""

from typing import Any


def message(shell: Any) -> dict[str, Any]:
    """It is empty outside a kernel."""
    return getattr(shell, "parent_header", None) or {}


def cell_id(shell: Any) -> str | None:
    """The front end's name for the running cell, which stays when the cell is edited."""
    metadata = message(shell).get("metadata", {})
    found: str | None = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return found

"""Writes a program as a script or a notebook."""

import ast
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gpudebug.replay import destination
from gpudebug.replay.data_file import data_name
from gpudebug.replay.program import Line, Program
from gpudebug.replay.text import one_line, string_literal
from gpudebug.store.calls import refs
from gpudebug.store.files import atomic_write
from gpudebug.units import format_bytes

MAX_SINGLE_STATEMENT_CELLS = 300  # a notebook of thousands of cells does not open
CELL_LINES = 400


@dataclass(frozen=True, eq=False)
class Cell:
    """Lines that run together: a notebook's code cell, or a section of a script."""

    lines: list[Line]
    position: int  # in a notebook, which code cell it is; in a script, its first line's number


@dataclass(frozen=True, eq=False)
class Document:
    """A replay as it was written to disk."""

    path: Path
    data_path: Path
    cells: list[Cell]  # the set-up first and the ending last

    def written(self, contents: str) -> str:
        """The sentence that begins an export's summary."""
        size = format_bytes(self.data_path.stat().st_size)
        return f"Wrote {self.path} ({contents}) and {self.data_path} ({size})."


def write(program: Program, header: list[str], path: Path, data: Path) -> Document:
    """Writes the replay and its data file. `header` is lines of plain text."""
    # Nested, so that an earlier replay keeps its own data if the new one does not fit the disk.
    with atomic_write(data) as data_file:
        mark = program.data.write(data_file)
        destination.check_data_is_unshared(path, data, mark)
        text, cells = _text(program, header, path, data, mark)
        with atomic_write(path) as file:
            file.write(text.encode())
    return Document(path, data, cells)


def _text(
    program: Program, header: list[str], path: Path, data: Path, mark: str
) -> tuple[str, list[Cell]]:
    places = [data_name(path), mark]
    if data.resolve().parent != path.resolve().parent or data.name != data_name(path):
        places.append(str(data.resolve()))
    set_up = (
        f"{program.set_up}\n\n\nDATA_FILE = find_data({', '.join(map(string_literal, places))})"
    )
    header = [one_line(line, 400) for line in header]
    if path.suffix.lower() == ".py":
        return _script(header, [[Line(set_up)], *_pack(program.groups), program.ending])
    many = len(program.groups) > MAX_SINGLE_STATEMENT_CELLS
    body = _pack(program.groups) if many else program.groups
    return _notebook(header, [[Line(set_up)], *body, program.ending])


def _pack(groups: list[list[Line]]) -> Iterator[list[Line]]:
    """Joins groups into cells of about `CELL_LINES`, and cuts longer ones between statements."""
    cell: list[Line] = []
    blank = Line("")
    for group in groups:
        if cell and len(cell) + len(group) > CELL_LINES:
            yield cell
            cell = []
        elif cell:
            cell.append(blank)
        for line in group:
            if len(cell) >= CELL_LINES and not line.depth:
                yield cell
                cell = []
            cell.append(line)
    if cell:
        yield cell


def _script(header: list[str], blocks: list[list[Line]]) -> tuple[str, list[Cell]]:
    texts = ["\n".join(f"# {line}".rstrip() for line in ("", *header))]
    cells, lineno = [], 1 + destination.signed_script("").count("\n")
    for lines in blocks:
        lineno += texts[-1].count("\n") + 2
        cells.append(Cell(lines, lineno))
        texts.append("\n".join([line.text for line in lines]))
    return destination.signed_script("\n\n".join(texts) + "\n"), cells


def _notebook(header: list[str], blocks: list[list[Line]]) -> tuple[str, list[Cell]]:
    from nbformat import v4

    # Indented, so that Markdown shows the recording's text as text.
    title = "\n".join([f"# {destination.SIGNATURE}", "", *(f"    {line}" for line in header)])
    set_up = v4.new_code_cell(blocks[0][0].text, metadata={"jupyter": {"source_hidden": True}})
    cells = [v4.new_markdown_cell(title), set_up]
    cells += [v4.new_code_cell(_cell_source(lines)) for lines in blocks[1:]]
    for number, cell in enumerate(cells):
        cell["id"] = f"cell-{number}"
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    checksum = destination.notebook_checksum(cells)
    notebook = v4.new_notebook(metadata={"kernelspec": kernel, destination.CHECKSUM_KEY: checksum})
    notebook.cells = cells
    return v4.writes(notebook) + "\n", [Cell(lines, n) for n, lines in enumerate(blocks)]


def _is_expression(code: str) -> bool:
    return isinstance(ast.parse(code).body[0], ast.Expr)


def _cell_source(lines: list[Line]) -> str:
    """A call that ends a cell gets a semicolon, or Jupyter would keep the array that it returns."""
    last = next((line for line in reversed(lines) if line.code[:1] not in ("#", "")), None)
    texts = []
    for line in lines:
        shown = line is last and line.call and not line.depth
        returns_object = shown and line.call and next(refs(line.call.result), None) is not None
        if returns_object and _is_expression(line.code):
            line = replace(line, code=f"{line.code};")
        texts.append(line.text)
    return "\n".join(texts)


def cell_texts(document: Document) -> list[str]:
    """As they are on disk. A script has two: its set-up and the rest."""
    text = document.path.read_text(encoding="utf-8")
    if document.path.suffix.lower() == ".py":
        lines, body = text.split("\n"), document.cells[1].position - 1
        return ["\n".join(lines[:body]), "\n".join(lines[body:])]
    cells = json.loads(text)["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]

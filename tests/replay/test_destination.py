import re

import nbformat
import pytest
from nbformat import v4

from gpudebug.errors import UsageError
from gpudebug.replay.destination import CHECKSUM_KEY
from gpudebug.replay.export import export_replay
from tests.support.traced_calls import traced


@pytest.fixture(scope="module")
def traces():
    return [traced("y = x * 2", before=f"x = np.arange({n})").trace for n in (3, 4)]


def assert_refused(trace, path, why):
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(UsageError, match=why):
        export_replay(trace, path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "why"),
    [
        ("r.py", rb"x \* 2", b"x * 3", "edited"),
        ("r.py", rb"\Z", b"# a note\n", "edited"),
        ("r.py", rb"\A", b"import os\n", "edited"),
        ("r.py", rb"\Z", b"# \xe9\n", "edited"),
        ("r.py", rb"# Checksum .*\n", b"", "no checksum"),  # as the first release wrote it
        ("r.ipynb", CHECKSUM_KEY.encode(), b"other", "no checksum"),
        ("r.ipynb", rb"x \* 2", b"x * 3", "edited"),
        ("r.ipynb", rb"Device: ", b"My device: ", "edited"),
        ("r.ipynb", rb"\}\s*\Z", b"", "edited"),
        ("r.py.bin", rb"\A.", b"!", "not a replay's data"),
        ("r.py.bin", rb"(?s).+", b"mine", "not a replay's data"),
    ],
)
def test_a_changed_replay_is_kept(traces, tmp_path, name, pattern, replacement, why):
    path, changed = tmp_path / name.removesuffix(".bin"), tmp_path / name
    export_replay(traces[0], path)
    changed.write_bytes(re.sub(pattern, replacement, changed.read_bytes()))
    assert_refused(traces[1], path, why)


def test_a_notebook_that_was_only_run_and_saved_is_replaced(traces, tmp_path):
    path = export_replay(traces[0], tmp_path / "r.ipynb").path
    notebook = nbformat.read(path, 4)
    notebook.cells[-1].update(execution_count=3, outputs=[v4.new_output("stream", text="Same.")])
    notebook.cells.append(v4.new_code_cell(""))
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)
    export_replay(traces[1], path)
    assert "Same." not in path.read_text()
    notebook.cells.append(v4.new_markdown_cell("What I found"))
    nbformat.write(notebook, path)
    assert_refused(traces[0], path, "edited")


def test_a_renamed_replay_keeps_its_data(traces, tmp_path):
    path = export_replay(traces[0], tmp_path / "r.py").path
    mine = path.rename(tmp_path / "mine.py")
    assert_refused(traces[1], path, "mine.py needs the data")
    export_replay(traces[0], path)  # the same data
    mine.unlink()
    export_replay(traces[1], path)

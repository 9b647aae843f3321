"""The manual's examples run, and its links and reference hold."""

import re
from pathlib import Path

import pytest

import gpudebug
from gpudebug.capture.options import NAMES
from gpudebug.cli import COMMANDS
from gpudebug.magics.header import CELL_MAGICS
from tests.support.kernel import Kernel

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.fixture(scope="module")
def reader():
    """A kernel of its own, since the examples change log levels and the like."""
    kernel = Kernel()
    yield kernel
    kernel.close()


@pytest.mark.examples
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(reader, page, tmp_path):
    if any("import torch" in example for example in examples(page)):
        pytest.importorskip("torch")
    reader.reset()
    reader.ok(f"import os; os.chdir({str(tmp_path)!r}); del os", store_history=False)
    for example in examples(page):
        text = reader.ok(example).text
        assert "fault in gpudebug" not in text and "gpudebug could not" not in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_names_all_that_is_public():
    public = [name for name in [*gpudebug.__all__, *dir(gpudebug.Recording)] if name[0] != "_"]
    names = [name for name in public if "ipython" not in name] + list(COMMANDS)
    names += [f"--{name.replace('_', '-')}" for name in NAMES] + [f"%%{m}" for m in CELL_MAGICS]
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []

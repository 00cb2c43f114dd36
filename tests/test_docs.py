"""Every snippet of the manual runs, its links lead somewhere, and the reference is current."""

import re
import runpy
from pathlib import Path

import lightning
import pytest
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_snippets_run_in_order(page):
    if page.name == "weights.md":
        pytest.importorskip("accelerate")  # for Hugging Face's Trainer
    namespace = {"__name__": "snippet"}
    for number, code in enumerate(blocks(page, "python"), 1):
        exec(compile(code, f"{page.name}, snippet {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.skipif(Version(lightning.__version__) < Version("2.6"), reason="signatures differ")
def test_the_reference_matches_the_docstrings():
    built = runpy.run_path(ROOT / "docs/build_api.py")["page"]()
    assert built == (ROOT / "docs/api.md").read_text(encoding="utf-8"), "run docs/build_api.py"

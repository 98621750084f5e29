"""The README and the manual point only at what exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    for script in re.findall(r"\b(?:benchmarks|scripts)/[\w/]+\.\w+", text):
        assert (ROOT / script).exists(), script
    for module in re.findall(r"-m (benchmarks[\w.]*\w)", text):
        path = ROOT / module.replace(".", "/")
        assert (path / "__main__.py").exists() or path.with_suffix(".py").exists(), module


def test_the_readme_lists_every_page():
    readme, pages = (ROOT / "README.md").read_text(), (ROOT / "docs").glob("*.md")
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme] == []

"""Every link of the manual leads somewhere, and every file that it names exists."""

import re

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = (
    "pdloop",
    "pd",
    "router",
    "stage",
    "transport",
    "scripts",
    "tests",
    "configs",
    "deploy",
    "docs",
)
FILE_NAMES = {path.name for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    """As GitHub makes them from headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@each_page
def test_every_link_leads_to_a_file_or_a_heading(page):
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_every_named_file_exists(page):
    text = page.read_text()
    for path in re.findall(rf"(?<![\w/.~-])(?:{'|'.join(FOLDERS)})/[\w/.*-]*[\w*]", text):
        assert any(ROOT.glob(path)), path
    assert set(re.findall(r"`(\w+\.py)\b", text)) <= FILE_NAMES


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/(\S+)\)", PAGES[0].read_text(), re.M))
    assert listed == {page.name for page in PAGES[1:]}

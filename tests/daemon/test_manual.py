"""The manual's links and paths lead somewhere, and its tables follow the code's."""

import re

import pytest
from support.programs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


@each_page
def test_paths_exist(page):
    named = re.findall(
        r"`((?:client|common|daemon|deploy|docs|kernels|proto|tests)/[\w./-]*)`", prose(page)
    )
    assert [path for path in named if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("common/abilities.h", r"^    X\((\w+),"),
        ("daemon/compiler/lower/rule.h", r'^    X\(\w+, "(\w+)"'),
    ],
    ids=["abilities", "op_flags"],
)
def test_every_word_of_the_protocol_is_documented(header, pattern):
    names = re.findall(pattern, (ROOT / header).read_text(), re.M)
    manual = (ROOT / "docs/formats.md").read_text()
    assert names and [name for name in names if f"| `{name}` |" not in manual] == []

"""The README's program runs as pasted, and the manual's links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    """The targets of links and images. Text inside code is not a link."""
    inline = [child for token in tokens(page) for child in token.children or ()]
    return [target for t in inline if (target := t.attrGet("href") or t.attrGet("src"))]


def anchors(page):
    """As GitHub makes them from headings."""
    parsed = tokens(page)
    titles = [parsed[i + 1] for i, token in enumerate(parsed) if token.type == "heading_open"]
    texts = ("".join(child.content for child in title.children) for title in titles)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def broken_links(page):
    broken = []
    for link in links(page):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.slow
def test_the_readmes_program_runs_as_pasted_and_learns(tmp_path):
    program = next(t.content for t in tokens(README) if t.type == "fence" and t.info == "python")
    script = tmp_path / "train.py"
    script.write_text(program, encoding="utf-8")

    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)

    assert (done.returncode, done.stderr) == (0, "")
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines()]
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {ROOT / urlsplit(link).path for link in links(README)} == {README}


def test_missing_files_and_anchors_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# `run.report()`\n\n```sh\n# a comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Two words\n\n"
        "[a](#two-words) [b](other.md#runreport) [c](https://example.com/) `[d](code.md)`\n"
        "[e](#absent) [f](other.md#a-comment) ![g](absent.svg)\n\n"
        "| Table |\n|---|\n| [h](absent.md) |\n"
    )
    assert broken_links(page) == ["#absent", "other.md#a-comment", "absent.svg", "absent.md"]

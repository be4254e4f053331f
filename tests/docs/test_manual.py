"""The manual's links lead somewhere, and its generated tables match the source."""

import re
import subprocess

import pytest

from omni_core.cli import tables
from support import docs

INDEX = docs.ROOT / "docs/README.md"
LINKING_PAGES = [*docs.PAGES, docs.ROOT / "CHANGELOG.md"]


def prose(page):
    """Returns a page without its code blocks, where `#` starts a comment and not a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Returns the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yields the file and the anchor of each relative link on a page."""
    for address in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in address:
            path, _, anchor = address.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def leads_somewhere(file, anchor):
    return file.exists() and (not anchor or anchor in anchors(file))


def broken_links(page):
    return [f"{file}#{anchor}" for file, anchor in links(page) if not leads_somewhere(file, anchor)]


@pytest.mark.parametrize("page", LINKING_PAGES, ids=lambda page: str(page.relative_to(docs.ROOT)))
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_and_a_missing_anchor_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `real` one\n[a](#a-real-one) [b](gone.md) [c](#code)\n```sh\n# code\n```\n"
    )
    assert broken_links(page) == [f"{tmp_path / 'gone.md'}#", f"{page}#code"]


def test_an_index_lists_every_page():
    indexes = [INDEX, docs.ROOT / "docs/reference/models/README.md"]
    listed = {file for index in indexes for file, _ in links(index)}
    assert set(docs.ROOT.glob("docs/**/*.md")) - listed - {INDEX} == set()


def test_every_page_that_the_source_names_exists():
    pattern = r"docs/[A-Za-z0-9_./-]+\.md(#[a-z0-9_-]+)?"
    search = ["git", "grep", "--only-matching", "--extended-regexp", pattern, "--", ":!*.md"]
    mentions = subprocess.check_output(search, cwd=docs.ROOT, text=True).splitlines()
    missing = []
    for mention in mentions:
        path, _, anchor = mention.rpartition(":")[2].partition("#")
        if not leads_somewhere(docs.ROOT / path, anchor):
            missing.append(mention)
    assert missing == []


def test_the_generated_tables_are_up_to_date(capsys):
    pages = [str(page) for page in docs.PAGES if "<!-- table: " in page.read_text()]
    assert tables.main(["--check", *pages]) == 0, capsys.readouterr().err

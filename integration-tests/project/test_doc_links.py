"""Every relative link in the repository's Markdown leads to a file, and its anchor to a heading."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).parents[2]
# Environments, builds and servers' data hold other projects' Markdown.
FOREIGN_FOLDERS = {"build", "data", "dist", "node_modules", "site-packages", "target"}


def pages_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if (path.name.startswith(".") and path.name != ".github") or path.is_symlink():
            continue
        if path.suffix == ".md":
            yield path
        elif path.is_dir() and path.name not in FOREIGN_FOLDERS:
            yield from pages_in(path)


def parse(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings."""
    tokens = parse(page)
    counts: Counter[str] = Counter()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            title = "".join(part.content for part in heading.children or ())
            counts[re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")] += 1
    return {f"{slug}-{n}" if n else slug for slug, count in counts.items() for n in range(count)}


def broken_links(page: Path) -> Iterator[str]:
    parts = [part for token in parse(page) for part in token.children or ()]
    for link in (str(part.attrs[key]) for part in parts for key in ("href", "src") if key in part.attrs):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        anchor = unquote(url.fragment) if target.suffix == ".md" else ""
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def test_every_relative_link_resolves():
    pages = list(pages_in(ROOT))
    assert {ROOT / "README.md", ROOT / "docs/reference/api.md"} <= set(pages)
    assert [f"{page.relative_to(ROOT)}: {link}" for page in pages for link in broken_links(page)] == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# It's `here`\n\n[good](page.md#its-here) [file](gone.md) ![image](gone.png) `[code](x)`\n\n"
        "| Table |\n|-|\n| [heading](#gone) |\n"
    )
    assert list(broken_links(page)) == ["gone.md", "gone.png", "#gone"]

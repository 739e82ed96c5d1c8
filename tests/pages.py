"""The pages of the manual, parsed into their snippets, inline code, links and anchors."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Snippet:
    language: str
    code: str
    line: int  # where its fence opens, from 1


class Page:
    def __init__(self, path):
        self.path = path
        self._blocks = MarkdownIt("commonmark").enable("table").parse(path.read_text(encoding="utf-8"))
        self._spans = [span for block in self._blocks for span in block.children or ()]

    def __repr__(self):
        return self.path.relative_to(ROOT).as_posix()

    @property
    def snippets(self):
        """An indented block is one with no language."""
        blocks = [block for block in self._blocks if block.type in ("fence", "code_block")]
        return [Snippet(block.info, block.content, block.map[0] + 1) for block in blocks]

    @property
    def inline_code(self):
        return [span.content for span in self._spans if span.type == "code_inline"]

    @property
    def links(self):
        """The file and the anchor of each link within the project."""
        targets = [span.attrs["href"] for span in self._spans if span.type == "link_open"]
        parts = [target.partition("#") for target in targets if "://" not in target]
        return [((self.path.parent / file).resolve() if file else self.path, anchor) for file, _, anchor in parts]

    @property
    def anchors(self):
        """As GitHub makes them from headings, numbering those that repeat."""
        names = [
            re.sub(r"[^\w -]", "", "".join(span.content for span in self._blocks[n + 1].children).lower())
            for n, block in enumerate(self._blocks)
            if block.type == "heading_open"
        ]
        names = [name.replace(" ", "-") for name in names]
        return {f"{name}-{seen}" if (seen := names[:n].count(name)) else name for n, name in enumerate(names)}


PAGES = [Page(path.resolve()) for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]]

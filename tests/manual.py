"""The pages of the manual, and the code that they show."""

import re
from typing import NamedTuple

from support import ROOT

PAGES = ["README.md", "results/README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_BLOCK_OR_SPAN = re.compile(f"{BLOCK.pattern}|`((?:ablate|make|python|pip|eval) [^`]+)`", BLOCK.flags)


class Snippet(NamedTuple):
    kind: str  # a block's language, `command` for a line of a shell block, or `inline` for a command in a sentence
    text: str


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def snippets(page):
    """The code that a page shows, in its order."""
    for language, block, inline in _BLOCK_OR_SPAN.findall(text_of(page)):
        if inline:
            yield Snippet("inline", " ".join(inline.split()))
        elif language == "sh":
            for line in block.replace("\\\n", " ").splitlines():
                if line.strip():
                    yield Snippet("command", line)
        else:
            yield Snippet(language, block)

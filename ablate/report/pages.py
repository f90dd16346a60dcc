"""The templates of ablate's pages, in which users' text stays text."""

import re

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape


def markdown_text(text: str) -> str:
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    escaped = re.sub(r"^([-+])(?= )", r"\\\1", escaped)  # "+ canon" would open a list
    escaped = re.sub(r"^(\d+)([.)])(?= )", r"\1\\\2", escaped)  # and so would "1. canon"
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


TEMPLATES = Environment(
    loader=PackageLoader("ablate.report"),
    autoescape=select_autoescape(["html"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters["md"] = markdown_text

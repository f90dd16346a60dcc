"""The folders that ship with ablate: inside the package in a wheel, and beside it in a checkout."""

from pathlib import Path


def bundled(name: str) -> Path:
    package = Path(__file__).resolve().parent.parent
    inside = package / "_bundled" / name
    return inside if inside.is_dir() else package.parent / name

"""Finding the files that a path stands for."""

import glob
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ablate.data.files import format_of, reading
from ablate.errors import UsageError, nearest
from ablate.paths import user_path
from ablate.records.files import is_index
from ablate.terminal import warn_once

log = logging.getLogger(__name__)


def find_files(key: str, given: str, suffixes: Sequence[str] = ()) -> list[Path]:
    """A file, the files that match a glob, or those under a folder that have one of the suffixes."""
    path = user_path(given).absolute()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = _under(path, suffixes)
        if not found:
            raise UsageError(f"{key}={given} is empty: it holds no {' or '.join(suffixes) or 'visible'} files.")
        return found
    # Only what the user typed is a pattern: the working directory may have brackets in its name.
    matches = [match.absolute() for match in _matches(user_path(given))]
    found = sorted({file for match in matches for file in (_under(match, suffixes) if match.is_dir() else [match])})
    if found:
        return found
    near = nearest(path.name, (sibling.name for sibling in path.parent.glob("*")))
    raise UsageError(f"{key}={given}: no such file or folder. {near}".strip())


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` of the datasets library wrote it."""
    has_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_one_split or (folder / "dataset_dict.json").is_file()


def _matches(pattern: Path) -> list[Path]:
    """The pattern is followed part by part, since glob's own `**` goes round a cycle of links for ever."""
    found = [Path(pattern.anchor)]
    parts = pattern.relative_to(pattern.anchor).parts
    for part in [*parts, "*"] if parts[-1:] == ("**",) else parts:
        if part == "**":
            found = [below for folder in found if folder.is_dir() for below in _folders(folder)]
        elif re.search(r"[*?[]", part):
            named = (folder / name for folder in found for name in glob.glob(part, root_dir=folder))  # noqa: PTH207
            found = [path for path in named if _is_data(path)]
        else:
            found = [folder / part for folder in found if os.path.lexists(folder / part)]
    return found


def _under(root: Path, suffixes: Sequence[str]) -> list[Path]:
    found, left_out = [], []
    for path in itertools.chain.from_iterable(map(_listing, _folders(root))):
        if path.name.startswith("."):
            left_out.append(path.name)
        elif path.is_dir() or is_index(path):
            continue
        elif suffixes and format_of(path) not in suffixes:
            left_out.append(path.name)
        else:
            found.append(path)
    if left_out and found:
        kinds = f" or not {' or '.join(suffixes)}" if suffixes else ""
        log.info(f"{root}: left out {len(left_out)} that are hidden{kinds}, such as {min(left_out)}.")
    return sorted(found)


def _folders(root: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """A folder, and the visible folders under it. Links are followed."""
    if root.resolve() in above:
        raise UsageError(f"{root} is part of a cycle of links: it leads back to {root.resolve()}. Remove that link.")
    yield root
    for path in _listing(root):
        if path.is_dir() and not path.name.startswith(".") and _is_data(path):
            yield from _folders(path, (*above, root.resolve()))


def _listing(folder: Path) -> list[Path]:
    with reading(folder):
        return sorted(folder.iterdir())


def _is_data(path: Path) -> bool:
    """Whether something that a search came upon is data. What the user names is always read."""
    if not path.is_dir():
        return not is_index(path)
    if path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve()):
        warn_once([f"Left out {path}, a link to a folder that holds it."], logging.INFO)
        return False
    if _is_output(path):
        warn_once([f"Left out ablate's own outputs in {path.parent}."], logging.INFO)
        return False
    return True


def _is_output(folder: Path) -> bool:
    """Each kind is known by what it holds, so that any output_dir is found, and a user's own `runs` is not."""

    def holds(*names: str) -> bool:
        return all((folder / name).exists() for name in names)

    is_run = folder.parent.name == "runs" and bool(re.search(r"-[0-9a-f]{12}$", folder.name)) and holds("train.log")
    is_sweep = folder.parent.name == "sweeps" and holds("sweep.json")
    is_cache = holds("lock") and (holds("sources") or holds("tokenizers") or holds("downloads"))
    is_launchers = folder.parent.name == "hydra" and bool(re.fullmatch(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d", folder.name))
    is_of_plots = folder.name in ("checks", "comparisons") and all(entry.suffix == ".png" for entry in folder.iterdir())
    return is_of_plots or is_run or is_sweep or is_cache or is_launchers or holds("model.json", "model.safetensors")

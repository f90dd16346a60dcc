"""Further validation texts, which `val_sets` names."""

from dataclasses import dataclass, field

from ablate.data.files import format_of
from ablate.data.finding import find_files
from ablate.data.sources import JsonLines, Parquet, Source, Stdlib, Text, TextSource
from ablate.data.text import passages, sample_of, split_text
from ablate.errors import UsageError
from ablate.spec import digest


@dataclass(frozen=True)
class ValSet:
    name: str
    hash: str
    passages: tuple[str, ...] = field(repr=False)


def read_val_set(name: str, path: str, data: Source) -> ValSet:
    """Read as much of the text as `data.val_bytes` allows.

    `stdlib` is the part of Python's library that is held out.
    """
    key = f"val_sets.{name}"
    if path == "stdlib":
        own_split = data if isinstance(data, Stdlib) else Stdlib(val_bytes=data.val_bytes, cache_dir=data.cache_dir)
        found = list(passages(split_text(own_split).val, data.val_bytes, skip=data.val_skip))
    else:
        found = _of_files(key, path, data)
    if not found:
        raise UsageError(f"{key}={path} is empty: it holds no text.")
    return ValSet(name, digest(found)[:16], tuple(found))


def _of_files(key: str, path: str, data: Source) -> list[str]:
    files = find_files(key, path)
    if trained := {file.resolve() for file in files} & {file.resolve() for file in data.files()[0]}:
        raise UsageError(f"{key}: {min(trained)} is also trained on. Name text that is not.")
    kind = next((source for source in (JsonLines, Parquet) if format_of(files[0]) in source.suffixes), Text)
    # They are read as the run's own data is.
    shared = {name: getattr(data, name) for name in ("field", "encoding") if hasattr(data, name)}
    fields = {name: value for name, value in shared.items() if name in kind.model_fields}
    source: TextSource = kind.parse({"val_bytes": data.val_bytes, "cache_dir": data.cache_dir, **fields})
    try:
        return sample_of(source.documents(files), data.val_bytes)
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from None

"""Plug-ins: files of the user's own parts. They run only when the user names them."""

import ast
import hashlib
import importlib.util
import linecache
import os
import sys
import traceback
import types
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ablate.errors import UsageError
from ablate.spec import GROUPS, Option

MOST_BYTES = 10_000_000


@dataclass(frozen=True)
class Plugin:
    """Frozen as it was read, so that an edit cannot reach the queued runs of a sweep."""

    path: str
    source: str

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()[:12]


_loaded: dict[Plugin, list[type[Option]]] = {}


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Run a file, so that the parts that it defines become options."""
    file = Path(path).expanduser().absolute()
    try:
        if file.stat().st_size > MOST_BYTES:
            raise UsageError(f"The plug-in {path} is over the limit of {MOST_BYTES:,} bytes.")
        source = importlib.util.decode_source(file.read_bytes())
    except OSError as error:
        raise UsageError(f"The plug-in {path} cannot be read: {error.strerror}.") from None
    except (SyntaxError, UnicodeError) as error:
        raise UsageError(f"The plug-in {path} is not UTF-8 text: {error}") from None
    activate(Plugin(str(file), source))


def activate(plugin: Plugin) -> None:
    if any(other.source == plugin.source for other in _loaded):
        return
    for other in [other for other in _loaded if other.path == plugin.path]:  # it was edited, as in a notebook
        _forget(_loaded.pop(other))
    importlib.import_module("ablate.train.job")  # ablate's own options come first, so a clash is the file's
    before, module = _options(), types.ModuleType(f"{Path(plugin.path).stem}_{plugin.hash}".replace(".", "_"))
    module.__file__, sys.modules[module.__name__], _loaded[plugin] = plugin.path, module, []
    linecache.cache[plugin.path] = (len(plugin.source), None, plugin.source.splitlines(True), plugin.path)
    try:
        try:
            exec(compile(plugin.source, plugin.path, "exec"), module.__dict__)
        except (Exception, SystemExit) as error:
            raise UsageError(blame(error) or f"{plugin.path}: {error}") from None
        _loaded[plugin] = [option for option in _options() if option not in before]
        _check(plugin)
    except UsageError:
        _forget([option for option in _options() if option not in before])
        del _loaded[plugin]
        raise


def loaded() -> list[Plugin]:
    return list(_loaded)


def offered() -> list[str]:
    """The overrides that choose the loaded parts."""
    return [f"{option.group}={option.kind}" for options in _loaded.values() for option in options]


def used_by(parts: Iterable[object]) -> list[Plugin]:
    """Those that define any of these parts, or a class that one is built on."""
    classes = {cls for part in parts for cls in type(part).__mro__}
    return [plugin for plugin, options in _loaded.items() if classes.intersection(options)]


def blame(error: BaseException) -> str | None:
    """The error with its file and line, if it came through a plug-in."""
    paths, what = {plugin.path for plugin in _loaded}, f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename in paths:
        return f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename in paths:
            return f"{frame.filename}, line {frame.lineno}: {error if isinstance(error, UsageError) else what}"
    return None


def _options() -> list[type[Option]]:
    return [option for group in GROUPS.values() for option in group.values()]


def _forget(options: Iterable[type[Option]]) -> None:
    for option in options:
        del GROUPS[option.group][option.kind]


def _check(plugin: Plugin) -> None:
    if not _loaded[plugin]:
        raise UsageError(
            f'{plugin.path} defines no option. Give a class a kind: class Mish(ablate.Activation, kind="mish")'
        )
    lines = {node.name: node.lineno for node in ast.walk(ast.parse(plugin.source)) if isinstance(node, ast.ClassDef)}
    for option in _loaded[plugin]:
        where = f"{plugin.path}, line {lines.get(option.__name__, 1)}: {option.__name__}"
        if option.__abstractmethods__:
            raise UsageError(f"{where} lacks the method {' and '.join(sorted(option.__abstractmethods__))}.")
        for name, field in option.model_fields.items():
            if getattr(field.annotation, "__origin__", field.annotation) in (list, dict, set):
                raise UsageError(f"{where}.{name} should be a number, text, a bool or a tuple, since specs are frozen.")

"""Plug-ins: files of the user's own parts. They run only when the user names them."""

import ast
import hashlib
import importlib
import os
import re
import sys
import traceback
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ablate import local_modules
from ablate.errors import UsageError
from ablate.local_modules import LocalModule
from ablate.paths import user_path
from ablate.spec import GROUPS, Option, digest


@dataclass(frozen=True)
class Plugin:
    """A file and its local modules, frozen as they were read, so that an edit cannot reach a sweep's queued runs."""

    path: str
    source: str
    modules: tuple[LocalModule, ...] = ()

    @property
    def hash(self) -> str:
        if self.modules:
            return digest(self.source, [(module.name, module.source) for module in self.modules])[:12]
        return hashlib.sha256(self.source.encode()).hexdigest()[:12]


_loaded: dict[Plugin, list[type[Option]]] = {}
_adopted: list[Plugin] = []


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Run a file, so that the parts that it defines become options."""
    file = user_path(path).absolute()
    source = local_modules.read_source(file)
    importlib.invalidate_caches()
    _import_own_options()
    imported_before = set(sys.modules) - {module.name for other in _loaded for module in other.modules}
    plugin = Plugin(str(file), source, local_modules.imported_by(file, source))
    activate(plugin)
    # Reading the source cannot find a module whose name or folder is computed. Running it has shown those.
    unforeseen = set(sys.modules) - imported_before - {module.name for other in _loaded for module in other.modules}
    if computed := list(local_modules.already_imported(unforeseen)):
        for module in computed:
            del sys.modules[module.name]
        activate(Plugin(str(file), source, local_modules.imported_by(file, source, computed)))


def activate(plugin: Plugin) -> None:
    if any(other.hash == plugin.hash for other in _loaded):
        return
    for edited in [other for other in _loaded if other.path == plugin.path]:  # as in a notebook
        unload(edited)
    _import_own_options()
    options_before = _options()
    _loaded[plugin] = []
    try:
        try:
            _run(plugin)
        finally:
            _loaded[plugin] = [option for option in _options() if option not in options_before]
        _check(plugin)
    except UsageError:
        unload(plugin)
        raise


def adopt(parts: Mapping[type[Option], Plugin]) -> None:
    """Take classes that exist already as the work of these plug-ins, in place of any that were adopted before."""
    for plugin in _adopted:
        _loaded.pop(plugin, None)
    _adopted[:] = dict.fromkeys(parts.values())
    for option, plugin in parts.items():
        _loaded.setdefault(plugin, []).append(option)


def unfiled() -> list[type[Option]]:
    """The parts that are neither ablate's nor from a plug-in file, such as those of a notebook's cells."""
    filed = {option for plugin, options in _loaded.items() if plugin not in _adopted for option in options}
    return [option for option in _options() if option.defined_in and option not in filed]


def unload(plugin: Plugin) -> None:
    for option in _loaded.pop(plugin):
        del GROUPS[option.group][option.kind]
        if option.replaced_option:
            GROUPS[option.group][option.kind] = option.replaced_option
    _serve_local_modules()


def _import_own_options() -> None:
    """ablate's own options come first, so that a clash of names is the plug-in's."""
    importlib.import_module("ablate.jobs.run_spec")


def _serve_local_modules() -> None:
    local_modules.serve(module for plugin in _loaded for module in plugin.modules)


def _run(plugin: Plugin) -> None:
    _serve_local_modules()
    module = types.ModuleType(f"{Path(plugin.path).stem}_{plugin.hash}".replace(".", "_"))
    sys.modules[module.__name__] = module
    folder = str(Path(plugin.path).parent)
    sys.path.append(folder)  # for a module beside it whose name is computed
    try:
        local_modules.run_source(plugin.path, plugin.source, module)
    except (Exception, SystemExit) as error:
        raise UsageError(blame(error) or f"{plugin.path}: {error}") from None
    finally:
        sys.path.remove(folder)


def loaded() -> list[Plugin]:
    return list(_loaded)


def offered() -> list[str]:
    """The overrides that choose the loaded parts."""
    return [f"{option.group}={option.kind}" for options in _loaded.values() for option in options]


def used_by(parts: Iterable[object]) -> list[Plugin]:
    """The plug-ins that define any of these parts, or a class that one is built on."""
    classes = {cls for part in parts for cls in type(part).__mro__}
    return [plugin for plugin, options in _loaded.items() if classes.intersection(options)]


def defines(option: type[Option]) -> bool:
    """Whether a loaded plug-in brought this class."""
    return any(option in options for options in _loaded.values())


def blame(error: BaseException) -> str | None:
    """The error with its file and line, if it came through a plug-in or one of its modules."""
    paths = {plugin.path for plugin in _loaded} | {module.path for plugin in _loaded for module in plugin.modules}
    if isinstance(error, SyntaxError) and error.filename in paths:
        return f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}"
    what = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename in paths:
            return f"{frame.filename}, line {frame.lineno}: {what}"
    # The compiler has no frames of the code that it traces, and quotes them in its message.
    for path, line in reversed(re.findall(r'File "(.+)", line (\d+)', what)):
        if path in paths:
            return f"{path}, line {line}: {what.splitlines()[0]}"
    return None


def _options() -> list[type[Option]]:
    return [option for group in GROUPS.values() for option in group.values()]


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

"""The user's own modules that a plug-in imports: finding them, and serving them as they were read."""

import ast
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ablate.errors import UsageError
from ablate.terminal import warn_once

MOST_BYTES = 10_000_000  # in one file
MOST_MODULES = 1000
_NEVER_LOCAL = ("ablate", "hydra_plugins", "torch", "__main__")  # not even where they are run from a checkout


@dataclass(frozen=True)
class LocalModule:
    name: str
    path: str  # of a package, its __init__.py, which need not exist
    source: str

    @property
    def is_package(self) -> bool:
        return Path(self.path).name == "__init__.py"

    @property
    def relative_path(self) -> Path:
        """Where Python looks for a module of this name, below a folder on its path."""
        base = Path(*self.name.split("."))
        return base / "__init__.py" if self.is_package else base.with_suffix(".py")


def read_source(file: Path) -> str:
    try:
        if file.stat().st_size > MOST_BYTES:
            raise UsageError(f"The plug-in {file} is over the limit of {MOST_BYTES:,} bytes.")
        return importlib.util.decode_source(file.read_bytes())
    except OSError as error:
        raise UsageError(f"The plug-in {file} cannot be read: {error.strerror}.") from None
    except (SyntaxError, UnicodeError) as error:
        raise UsageError(f"The plug-in {file} is not UTF-8 text: {error}") from None


def imported_by(file: Path, source: str, also: Iterable[LocalModule] = ()) -> tuple[LocalModule, ...]:
    """The local modules that a plug-in's import statements reach, also those inside its functions."""
    found = {module.name: module for module in also}
    waiting = list(_names_imported(source, package=""))
    for module in found.values():
        waiting += _names_imported(module.source, _package_of(module))
    while waiting:
        name, parent = waiting.pop(0), None
        for depth in range(1, name.count(".") + 2):
            prefix = ".".join(name.split(".")[:depth])
            if prefix not in found:
                if (new := _find(prefix, parent, file)) is None:
                    break
                found[prefix] = new
                waiting += _names_imported(new.source, _package_of(new))
            parent = found[prefix]
        if len(found) > MOST_MODULES:
            raise UsageError(f"{file} imports over {MOST_MODULES:,} local modules. Install the large package.")
    return tuple(found[name] for name in sorted(found))


def already_imported(names: Iterable[str]) -> Iterator[LocalModule]:
    """The local ones among these entries of `sys.modules`."""
    for name in names:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec and spec.name == name and _is_local(spec) and (module := _read(spec)):
            yield module


def _package_of(module: LocalModule) -> str:
    return module.name if module.is_package else module.name.rpartition(".")[0]


def _names_imported(source: str, package: str) -> Iterator[str]:
    """In `from a import b`, b may be a module too."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # running the file reports this, with its line
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            named = node.args[0] if node.args else None
            if isinstance(named, ast.Constant) and isinstance(named.value, str) and not named.value.startswith("."):
                yield named.value


def _find(name: str, parent: LocalModule | None, plugin: Path) -> LocalModule | None:
    """A module beside the plug-in comes before one elsewhere on Python's path, but hides none that is installed."""
    search = importlib.machinery.PathFinder.find_spec
    if parent:
        inside = search(name.rpartition(".")[2], [str(Path(parent.path).parent)]) if parent.is_package else None
        return _read(inside, name) if inside else None
    beside = search(name, [str(plugin.parent)])
    finders = (finder for finder in sys.meta_path if finder is not _SERVER)
    elsewhere = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
    if elsewhere and not _is_local(elsewhere):
        if beside and beside.origin and beside.origin != str(plugin) and name not in _NEVER_LOCAL:
            warn_once([f"{beside.origin} is not used: `import {name}` gives the installed module. Rename the file."])
        return None
    # A folder with no __init__.py gives way to a real module, as it does in Python.
    spec = beside if beside and (beside.origin or not elsewhere) else elsewhere
    return _read(spec) if spec else None


def _is_local(spec: importlib.machinery.ModuleSpec) -> bool:
    top = spec.name.partition(".")[0]
    if top in _NEVER_LOCAL or top in sys.stdlib_module_names:
        return False
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return bool(places) and not any(_is_installed(Path(place)) for place in places)


def _is_installed(path: Path) -> bool:
    in_packages = "site-packages" in path.parts or "dist-packages" in path.parts
    return in_packages or path.is_relative_to(sysconfig.get_path("stdlib"))


def _read(spec: importlib.machinery.ModuleSpec, name: str | None = None) -> LocalModule | None:
    """The module's source, or None for a compiled module, which has no source to keep."""
    if spec.origin is None:
        folder = next(iter(spec.submodule_search_locations or []))
        return LocalModule(name or spec.name, str(Path(folder, "__init__.py").absolute()), "")
    file = Path(spec.origin).absolute()
    return LocalModule(name or spec.name, str(file), read_source(file)) if file.suffix == ".py" else None


def run_source(path: str, source: str, module: types.ModuleType) -> None:
    """Tracebacks show this source, whatever the file holds by then."""
    module.__file__ = path
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), module.__dict__)


class _Server(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers `import` with the frozen sources."""

    def __init__(self) -> None:
        self.modules: dict[str, LocalModule] = {}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if (module := self.modules.get(fullname)) is None:
            return None
        spec = importlib.machinery.ModuleSpec(fullname, self, origin=module.path)
        if module.is_package:
            spec.submodule_search_locations = [str(Path(module.path).parent)]
        return spec

    def exec_module(self, module: types.ModuleType) -> None:
        frozen = self.modules[module.__name__]
        run_source(frozen.path, frozen.source, module)


_SERVER = _Server()


def serve(modules: Iterable[LocalModule]) -> None:
    """From now on serve these modules, and no others. One that has changed is imported afresh."""
    served: dict[str, LocalModule] = {}
    for module in modules:
        if (other := served.setdefault(module.name, module)).source != module.source:
            raise UsageError(f"Two plug-ins import different modules as {module.name}: {other.path} and {module.path}.")
    for name, before in _SERVER.modules.items():
        if served.get(name) != before:
            sys.modules.pop(name, None)
    _SERVER.modules = served
    if _SERVER not in sys.meta_path:
        sys.meta_path.insert(0, _SERVER)

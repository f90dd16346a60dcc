"""The user's own parts: plug-in files, and classes from a notebook's cell or a script.

Such a class is written out as a plug-in. Its source then enters each run's hash, is kept in the run's folder, and can
be run by other processes. The source is the class, and whatever it uses of the user's classes, functions and constants.
That source is what trains, and a part is refused if the user's own objects are not what the source makes.
"""

import ast
import builtins
import inspect
import linecache
import symtable
import sys
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any
from weakref import WeakSet

from ablate import plugins
from ablate.errors import RunFailed, UsageError
from ablate.plugins import Plugin, local_modules
from ablate.plugins.copies import text_of
from ablate.spec import Option

Definition = ast.ClassDef | ast.FunctionDef

_read_before: WeakSet[type[Option]] = WeakSet()


@contextmanager
def plugged_in(files: Iterable[str] = ()) -> Iterator[None]:
    """Load these files. An error that then comes through any plug-in is the user's mistake, with its file and line."""
    for file in files:
        plugins.load_plugin(file)
    try:
        yield
    except RunFailed:
        raise
    except Exception as error:
        if blamed := plugins.blame(error):
            raise UsageError(blamed) from None
        raise


def adopt_own_parts() -> dict[type[Option], str]:
    """Returns those that cannot be written out, each with the reason. They matter only if they are used."""
    written = {}
    refused = {}
    for option in plugins.unfiled():
        try:
            written[option] = _as_plugin(option)
        except UsageError as error:
            refused[option] = _refusal([option], error)
    plugins.adopt(written)
    return refused


@contextmanager
def recorded_copies(options: Iterable[type[Option]]) -> Iterator[None]:
    """Within it, those of these parts that the caller can have changed are what their recorded source makes."""
    changeable = plugins.changeable()
    parts = {option: changeable[option] for option in options if option in changeable}
    with ExitStack() as stack:
        if parts:
            import torch

            try:
                with torch.random.fork_rng(devices=()):  # the source may draw or seed the caller's random numbers
                    stack.enter_context(plugins.as_recorded(parts))
            except UsageError as error:
                raise UsageError(_refusal(parts, error)) from None
        yield


def unlike_their_source() -> dict[type[Option], str]:
    """The parts that another process would not get as the caller has them, each with the reason."""
    refused = {}
    for option in plugins.changeable():
        try:
            with recorded_copies([option]):
                pass
        except UsageError as error:
            refused[option] = str(error)
    return refused


def _refusal(options: Iterable[type[Option]], error: UsageError) -> str:
    names = " with ".join(f"{option.group}={option.kind}" for option in options)
    return f"{names} cannot be recorded with its runs: {error}"


def _as_plugin(option: type[Option]) -> Plugin:
    frame = option.defined_in
    module = sys.modules.get(option.__module__)
    assert frame is not None
    if option not in _read_before:  # its module may have been reloaded, but a later edit is not what is running
        linecache.checkcache(frame.f_code.co_filename)
        _read_before.add(option)
    try:
        name = f"{option.group}-{option.kind}"
        source = _Writer(option, frame).source()
    except UsageError:
        # A module that can be imported is its own source, whatever it holds.
        is_importable = getattr(module, "__spec__", None) and option.__module__ != "__main__"
        if not is_importable or frame.f_locals is not frame.f_globals:
            raise
        name = option.__module__
        source = f"import {option.__module__}\n"
    path = Path.cwd() / f"<{name}>"
    return Plugin(str(path), source, local_modules.imported_by(path, source))


class _Writer:
    """Gathers the source of an option, after that of everything that it uses."""

    def __init__(self, option: type[Option], frame: FrameType) -> None:
        self.option = option
        self.module = option.__module__
        self.names = ChainMap(dict(frame.f_locals), frame.f_globals)
        self.imports: set[str] = set()
        self.statements: list[str] = []
        self._seen: set[str] = set()

    def source(self) -> str:
        self._add(self.option.__name__, self.option)
        return "\n".join(sorted(self.imports)) + "\n\n\n" + "\n\n\n".join(self.statements) + "\n"

    def _add(self, name: str, value: Any) -> None:
        if name in self._seen:
            return
        self._seen.add(name)
        unwrapped = inspect.unwrap(value) if callable(value) else value
        is_code = inspect.isclass(value) or inspect.isfunction(unwrapped)
        if inspect.ismodule(value):
            self.imports.add(f"import {_aliased(value.__name__, name)}")
        elif is_code and value.__module__ == self.module:
            self._add_definition(name, value)
        elif home := _home_of(value):
            self.imports.add(f"from {home} import {_aliased(value.__name__, name)}")
        else:
            self.statements.append(f"{name} = {_literal(name, value)}")

    def _add_definition(self, name: str, value: Any) -> None:
        node = _definition_of(value)
        if isinstance(node, ast.ClassDef) and value is not self.option:  # which has a plug-in of its own
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "kind"]
        text = ast.unparse(node)
        for base in getattr(value, "__bases__", ()):
            if base.__module__ == self.module and self.names.get(base.__name__, base) is not base:
                raise UsageError(f"{base.__name__} has been defined again since. Run the cell of {node.name} again.")
        for used in _global_names(symtable.symtable(text, name, "exec")):
            if used.startswith("__"):
                continue
            if used in self.names:
                self._add(used, self.names[used])
            elif not hasattr(builtins, used):
                raise UsageError(f"{node.name} uses {used}, which is not defined.")
        for dotted in (ast.unparse(inner) for inner in ast.walk(node) if isinstance(inner, ast.Attribute)):
            if dotted in sys.modules:  # as after `import scipy.special`
                self.imports.add(f"import {dotted}")
        if isinstance(node, ast.ClassDef):
            text = "\n".join([text, *_reassignments(node, value)])
        self.statements.append(text if name == node.name else f"{text}\n\n\n{name} = {node.name}")


def _reassignments(node: ast.ClassDef, cls: type) -> Iterator[str]:
    """A line for each constant of a class that has been given another value since, as by `Act.gain = 8.0`."""
    statements = [statement for statement in node.body if not isinstance(statement, Definition)]
    names = [inner.id for statement in statements for inner in ast.walk(statement) if isinstance(inner, ast.Name)]
    mentions = Counter(names)
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], written) | ast.AnnAssign(ast.Name(name), _, ast.expr() as written):
                if mentions[name] > 1 or name not in vars(cls) or name.startswith("__") or name == "model_config":
                    continue  # the class's own body, or its metaclass, may have changed it
                with suppress(ValueError, TypeError, UsageError):  # it is no constant
                    current = _literal(name, vars(cls)[name])
                    if current != _literal(name, ast.literal_eval(written)):
                        yield f"{node.name}.{name} = {current}"


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for inner in table.get_children():
        yield from _global_names(inner)


def _aliased(own_name: str, name: str) -> str:
    return name if name == own_name else f"{own_name} as {name}"


def _home_of(value: Any) -> str | None:
    """The module that it can be imported from."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__name__", None)
    if isinstance(module, str) and isinstance(name, str):
        # torch's built-in functions name a private home, and are found under these.
        for home in (module, "torch", "torch.nn.functional"):
            if home != "__main__" and getattr(sys.modules.get(home), name, None) is value:
                return home
    return None


def _literal(name: str, value: object) -> str:
    with suppress(ValueError, SyntaxError, TypeError):
        if type(ast.literal_eval(repr(value))) is type(value) and not isinstance(value, set):
            return repr(value)
    raise UsageError(
        f"it uses {name}, a {type(value).__name__}, which has no source. Make it within the class, or make it a field."
    )


def _definition_of(value: Any) -> Definition:
    for text, line in _texts_that_may_define(value):
        with suppress(SyntaxError):
            for node in reversed(list(ast.walk(ast.parse(text)))):
                if isinstance(node, Definition) and node.name == value.__name__ and _holds(node, line):
                    return node
    raise UsageError(f"Python has no source for {value.__name__}. Put it in a file, and use ablate.load_plugin.")


def _texts_that_may_define(value: Any) -> Iterator[tuple[str, int | None]]:
    """The likeliest first, each with a line of the definition if one is known."""
    members = vars(value).values() if inspect.isclass(value) else [value]
    for member in members:
        function = inspect.unwrap(member) if hasattr(member, "__wrapped__") else member
        if inspect.isfunction(function):
            yield text_of(function.__code__.co_filename), function.__code__.co_firstlineno
    if frame := vars(value).get("defined_in"):
        yield text_of(frame.f_code.co_filename), None
    # A class with no method of its own is looked for in the script, or in the latest cell that has it.
    home = sys.modules.get(value.__module__)
    if script := getattr(home, "__file__", None):
        yield text_of(script), None
    for cell in reversed(getattr(home, "In", [])):
        yield cell, None


def _holds(node: Definition, line: int | None) -> bool:
    first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
    return line is None or first <= line <= (node.end_lineno or line)

"""A part from a notebook's cell or a script, written out as a plug-in.

Its source then enters each run's hash, is kept in the run's folder, and can be run by other processes. The source
is the class, and whatever it uses of the cell's or the script's own classes, functions and constants.
"""

import ast
import builtins
import inspect
import linecache
import symtable
import sys
from collections import ChainMap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from ablate import local_modules, plugins
from ablate.errors import UsageError
from ablate.plugins import Plugin
from ablate.spec import Option

Definition = ast.ClassDef | ast.FunctionDef


def adopt_own_parts() -> dict[type[Option], str]:
    """Returns those that cannot be written out, each with the reason. They matter only if they are used."""
    written, refused = {}, {}
    for option in plugins.unfiled():
        try:
            written[option] = _as_plugin(option)
        except UsageError as error:
            refused[option] = f"{option.group}={option.kind} cannot be recorded with its runs: {error}"
    plugins.adopt(written)
    return refused


def _as_plugin(option: type[Option]) -> Plugin:
    frame = option.defined_in
    module = sys.modules.get(option.__module__)
    assert frame is not None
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
    def __init__(self, option: type[Option], frame: FrameType) -> None:
        self.option, self.module = option, option.__module__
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
        is_code = inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value) if callable(value) else value)
        if inspect.ismodule(value):
            self.imports.add(f"import {value.__name__}" + ("" if name == value.__name__ else f" as {name}"))
        elif is_code and value.__module__ == self.module:
            self._add_definition(name, value)
        elif home := _importable_from(value):
            self.imports.add(f"from {home[0]} import {home[1]}" + ("" if name == home[1] else f" as {name}"))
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
            if used in self.names and not used.startswith("__"):
                self._add(used, self.names[used])
            elif not hasattr(builtins, used) and not used.startswith("__"):
                raise UsageError(f"{node.name} uses {used}, which is not defined.")
        for dotted in (ast.unparse(inner) for inner in ast.walk(node) if isinstance(inner, ast.Attribute)):
            if dotted in sys.modules:  # as after `import scipy.special`
                self.imports.add(f"import {dotted}")
        self.statements.append(text if name == node.name else f"{text}\n\n\n{name} = {node.name}")


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for inner in table.get_children():
        yield from _global_names(inner)


def _importable_from(value: Any) -> tuple[str, str] | None:
    module = getattr(value, "__module__", None)
    name = getattr(value, "__name__", None)
    if isinstance(module, str) and isinstance(name, str):
        # torch's built-in functions name a private home, and are found under these.
        for home in (module, "torch", "torch.nn.functional"):
            if home != "__main__" and getattr(sys.modules.get(home), name, None) is value:
                return home, name
    return None


def _literal(name: str, value: object) -> str:
    with suppress(ValueError, SyntaxError, TypeError):
        if type(ast.literal_eval(repr(value))) is type(value) and not isinstance(value, set):
            return repr(value)
    raise UsageError(
        f"it uses {name}, a {type(value).__name__}, which has no source. Make it within the class, or make it a field."
    )


def _definition_of(value: Any) -> Definition:
    """A cell's text is known only to `linecache`, by the file name that its code has."""
    members = vars(value).values() if inspect.isclass(value) else [value]
    functions = [
        inspect.unwrap(member) for member in members if inspect.isfunction(member) or hasattr(member, "__wrapped__")
    ]
    places: list[tuple[str, int | None]] = []
    places += [
        (function.__code__.co_filename, function.__code__.co_firstlineno)
        for function in functions
        if inspect.isfunction(function)
    ]
    if frame := vars(value).get("defined_in"):
        places.append((frame.f_code.co_filename, None))
    home = sys.modules.get(value.__module__)
    texts = [("".join(linecache.getlines(file)), line) for file, line in places]
    # A class with no method of its own is looked for in the script, or in the latest cell that has it.
    texts += [("".join(linecache.getlines(getattr(home, "__file__", None) or "")), None)]
    texts += [(cell, None) for cell in reversed(getattr(home, "In", []))]
    for text, line in texts:
        with suppress(SyntaxError):
            for node in reversed(list(ast.walk(ast.parse(text)))):
                if isinstance(node, Definition) and node.name == value.__name__ and _holds(node, line):
                    return node
    raise UsageError(f"Python has no source for {value.__name__}. Put it in a file, and use ablate.load_plugin.")


def _holds(node: Definition, line: int | None) -> bool:
    first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
    return line is None or first <= line <= (node.end_lineno or line)

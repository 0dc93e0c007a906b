"""Imports the files of --external_plugins, and runs their async code on one event loop per process."""

import ast
import importlib.util
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader, all_suffixes
from pathlib import Path
from types import ModuleType
from typing import Any

from hybrid_grpo.config.rewards import split_file
from hybrid_grpo.errors import UserError, did_you_mean, notify
from hybrid_grpo.plugins import swift
from hybrid_grpo.records import derive_seed


@dataclass(frozen=True)
class Plugins:
    """The imported plugin files, in which rewards are looked up by name."""

    modules: Mapping[str, ModuleType]  # those of --external_plugins, by the file's full path
    _named_modules: dict[str, ModuleType] = field(default_factory=dict)  # those that only FILE.py:NAME reaches

    @classmethod
    def load(cls, files: tuple[str, ...]) -> "Plugins":
        if files:
            swift.install()
        paths = {_full_path(file): file for file in files}
        return cls({str(path): _import(f"--external_plugins {file}", path) for path, file in paths.items()})

    @classmethod
    @cache
    def of(cls, files: tuple[str, ...]) -> "Plugins":
        """Like `load`, but cached, so that a worker with several rewards imports each file once."""
        return cls.load(files)

    def is_registered(self, name: str) -> bool:
        return name in swift.orms

    def owners(self, name: str) -> list[str]:
        """Return the files that define a callable of this name. A callable that several files import counts once."""
        found = {id(value): file for file, module in self.modules.items() if callable(value := vars(module).get(name))}
        return list(found.values())

    def files_of(self, name: str) -> tuple[str, ...]:
        """Return the files that a worker must import for this reward. Importing others might load a model."""
        if parts := split_file(name):
            return (str(_full_path(parts[0])),)
        return tuple(self.modules if self.is_registered(name) else self.owners(name))

    def find(self, name: str) -> Any:
        """Return the object of this name. For FILE.py:NAME, this imports the file if that hasn't been done."""
        if parts := split_file(name):
            return self._find_in_file(*parts)
        return swift.orms[name] if self.is_registered(name) else vars(self.modules[self.owners(name)[0]])[name]

    def _find_in_file(self, file: str, name: str) -> Any:
        path, label = _full_path(file), f"--reward_funcs {file}:{name}"
        module = self.modules.get(str(path)) or self._named_modules.get(str(path))
        if module is None:
            swift.install()
            module = self._named_modules[str(path)] = _import(label, path)
        found = swift.orms | {key: value for key, value in vars(module).items() if callable(value)}
        if name not in found:
            names = [key for key in found if not key.startswith("_")]
            raise UserError(
                f"{label}: the file has no such function.{did_you_mean(name, names)} "
                f"It has: {', '.join(names) or 'none'}."
            )
        return found[name]

    def names(self) -> list[str]:
        """Return the registered rewards' names, and those of the files' public functions."""
        functions = [
            name
            for module in self.modules.values()
            for name, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__ and not name.startswith("_")
        ]
        return [*swift.orms, *functions]


def _full_path(file: str) -> Path:
    return Path(file).expanduser().resolve()


def _import(label: str, path: Path) -> ModuleType:
    """Import a plugin. `label` is the flag and the value that name it."""
    if not path.is_file():
        raise UserError(f"{label}: no such file (looked for {path}). Give the path of a .py file.")
    if path.suffix not in all_suffixes():
        raise UserError(f"{label} is not a Python file. Give a file whose name ends in .py.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that a neighbour never replaces an installed package
    name, imports = _private_name(path), set[str]()
    try:
        imports = _imports_in(path)
        if "." in imports:  # only then, because it runs the folder's __init__.py
            name = f"{_import_package(path.parent)}.{path.stem.replace('.', '_')}"
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses and pickle look it up there
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # a script's sys.exit(0) must not look like a finished run
        sys.modules.pop(name, None)
        hidden = "".join(f"\n{text}" for text in _hidden_neighbours(path, imports))
        raise UserError(
            f"{label} failed to import. Fix this error in it:\n{_own_traceback(error, path)}{hidden}"
        ) from error
    for text in _hidden_neighbours(path, imports):
        notify(f"{label}: {text}")
    return module


def _private_name(path: Path) -> str:
    """Return a module name for a file or a folder. Another plugin or an installed package may have its own name."""
    return f"hybrid_grpo_plugin_{derive_seed(str(path)):x}"


def _imports_in(path: Path) -> set[str]:
    """Return the top-level names that a source file imports, and "." if it needs a package around it.

    It needs none for `from . import x` if it is an __init__.py, or if an `except` clause imports something instead.
    """
    names, optional = set[str](), set[ast.AST]()
    for node in ast.walk(ast.parse(path.read_bytes(), path)) if path.suffix == ".py" else ():  # parents come first
        if isinstance(node, ast.Try):
            if any(isinstance(line, ast.Import | ast.ImportFrom) for each in node.handlers for line in each.body):
                optional.update(node.body)
        elif isinstance(node, ast.Import):
            names |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(str(node.module).partition(".")[0])
        elif isinstance(node, ast.ImportFrom) and node not in optional and (node.level, path.stem) != (1, "__init__"):
            names.add(".")
    return names


def _import_package(folder: Path) -> str:
    """Import a folder as a package, and return its name. Outer folders with an __init__.py are its parents."""
    if folder != folder.parent and (folder.parent / "__init__.py").is_file() and "." not in folder.name:
        return importlib.import_module(f"{_import_package(folder.parent)}.{folder.name}").__name__
    name = _private_name(folder)
    if name not in sys.modules:
        init = folder / "__init__.py"
        spec = ModuleSpec(name, SourceFileLoader(name, str(init)) if init.is_file() else None, origin=str(init))
        spec.submodule_search_locations, spec.has_location = [str(folder)], init.is_file()
        package = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            if spec.loader:
                spec.loader.exec_module(package)
        except BaseException:
            del sys.modules[name]
            raise
    return name


def _hidden_neighbours(path: Path, imports: Iterable[str]) -> Iterator[str]:
    """Yield a sentence for each import that might mean a file beside the plugin, but finds another module."""
    for name in sorted(set(imports) - {".", path.stem}):
        for neighbour in filter(Path.is_file, (path.parent / f"{name}.py", path.parent / name / "__init__.py")):
            spec = (
                getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
            )
            if spec and Path(spec.origin or "").resolve() != neighbour.resolve():
                yield (
                    f"`import {name}` gives {spec.origin or 'another package'}, and not {neighbour}. "
                    f"For that file, write `from . import {name}`."
                )


def _own_traceback(error: BaseException, path: Path) -> str:
    """Format the error with only the frames from the plugin's folder. A SyntaxError shows its own line."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename != __file__ and Path(frame.filename).parent == path.parent
    ]
    return "".join(traceback.format_list(frames) + traceback.format_exception_only(error)).rstrip()


def submit_awaitable(awaitable: Awaitable[Any]) -> Callable[[], Any]:
    """Start `awaitable` on the event loop, and return a function that waits for its result."""
    import asyncio  # most workers never need it

    async def guarded() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # it would end the loop, and leave every caller waiting
            raise RuntimeError("the function called exit()") from error

    return asyncio.run_coroutine_threadsafe(guarded(), event_loop()).result


def event_loop() -> Any:
    """Return this process's event loop for plugins, which runs on a daemon thread."""
    return _loop(os.getpid())


@cache
def _loop(pid: int) -> Any:
    """Start a loop. It is cached by process id, because a forked child inherits the loop but not its thread."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop

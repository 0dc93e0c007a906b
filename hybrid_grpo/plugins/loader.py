"""Imports the files of --external_plugins, and runs their async code on one event loop per process."""

import importlib.util
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from hybrid_grpo.errors import UserError
from hybrid_grpo.plugins import swift
from hybrid_grpo.records import derive_seed


@dataclass(frozen=True)
class Plugins:
    """The imported plugin files, in which rewards are looked up by name."""

    modules: Mapping[str, ModuleType]  # by the file's full path

    @classmethod
    def load(cls, files: tuple[str, ...]) -> "Plugins":
        if files:
            swift.install()
        paths = {Path(file).expanduser().resolve(): file for file in files}
        return cls({str(path): _import(file, path) for path, file in paths.items()})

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
        return tuple(self.modules if self.is_registered(name) else self.owners(name))

    def find(self, name: str) -> Any:
        return swift.orms[name] if self.is_registered(name) else vars(self.modules[self.owners(name)[0]])[name]

    def names(self) -> list[str]:
        """Return the registered rewards' names, and those of the files' public functions."""
        functions = [
            name
            for module in self.modules.values()
            for name, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__ and not name.startswith("_")
        ]
        return [*swift.orms, *functions]


def _import(file: str, path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"--external_plugins {file}: no such file (looked for {path}). Give the path of a .py file.")
    # Not the file's own name, which another plugin or an installed package may have.
    name = f"hybrid_grpo_plugin_{derive_seed(str(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UserError(f"--external_plugins {file} is not a Python file. Give a file whose name ends in .py.")
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses and pickle look it up there
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # a script's sys.exit(0) must not look like a finished run
        del sys.modules[name]
        raise UserError(
            f"--external_plugins {file} failed to import. Fix this error in it:\n{_own_traceback(error, path)}"
        ) from error
    return module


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

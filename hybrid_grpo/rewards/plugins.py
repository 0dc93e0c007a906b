"""Imports the files of --external_plugins."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.seeds import derive_seed


def import_plugin(file: str) -> ModuleType:
    path = Path(file).expanduser().resolve()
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
    except (Exception, SystemExit) as error:  # a script's sys.exit(0) must not pass for a finished run
        del sys.modules[name]
        raise UserError(
            f"--external_plugins {file} failed to import. Fix this error in it:\n{_own_traceback(error, path)}"
        ) from error
    return module


def _own_traceback(error: BaseException, path: Path) -> str:
    """The error with the frames in the plugin and its neighbours. A SyntaxError shows its line by itself."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename != __file__ and Path(frame.filename).parent == path.parent
    ]
    return "".join(traceback.format_list(frames) + traceback.format_exception_only(error)).rstrip()

"""`hybrid-grpo report`: write an offline HTML page about a finished or running job."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from hybrid_grpo.config.flags import Command
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.errors import UserError
from hybrid_grpo.files import write_atomically
from hybrid_grpo.reporting.report.page import render
from hybrid_grpo.reporting.run_folder import ARGS, LOG


class ReportFlags(SettingsGroup):
    """Report"""

    dir: str = Field(min_length=1, description="a run's folder: the --output_dir of `hybrid-grpo train`")
    output: str | None = Field(None, min_length=1, description="the HTML file to write (default: DIR/report.html)")


COMMAND = Command("report", ReportFlags, "DIR [flags]", positionals=("dir",))


def run(words: Sequence[str]) -> None:
    flags = COMMAND.parse(words)
    folder = Path(flags.dir).expanduser()
    path = Path(flags.output).expanduser() if flags.output else folder / "report.html"
    if path.suffix not in (".html", ".htm"):
        raise UserError(f"--output {path} must end in .html.")
    try:
        _check_holds_a_run(folder)
        page = render(folder)
    except OSError as error:
        raise UserError(
            f"{error.filename or folder} can't be read ({error.strerror}). Check its permissions."
        ) from error
    try:
        write_atomically(path, page)
    except OSError as error:
        raise UserError(f"{path} can't be written ({error.strerror}). Name another file with --output.") from error
    print(path)


def _check_holds_a_run(folder: Path) -> None:
    if (folder / LOG).is_file() or (folder / ARGS).is_file():
        return
    near = [*sorted(folder.glob(f"*/{LOG}")), *folder.parent.glob(LOG)]
    hint = f"Did you mean {near[0].parent}?" if near else "Give the --output_dir of a run that has done a step."
    problem = f"has no {LOG}" if folder.is_dir() else "is no folder"
    raise UserError(f"{folder} {problem}. {hint}")

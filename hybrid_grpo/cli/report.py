"""`hybrid-grpo report`: write an offline HTML page about a finished or running job, or compare several."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from hybrid_grpo.config.flags import Command
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.errors import UserError, printable
from hybrid_grpo.files import write_atomically
from hybrid_grpo.reporting.report.page import render
from hybrid_grpo.reporting.run_folder import ARGS, LOG


class ReportFlags(SettingsGroup):
    """Report"""

    dir: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        description="a run's folder, which is the --output_dir of `hybrid-grpo train`; give several to compare them"
    )
    output: str | None = Field(
        None,
        min_length=1,
        description="the HTML file to write (default: DIR/report.html, or for several runs ./comparison.html)",
    )


COMMAND = Command("report", ReportFlags, "DIR [DIR ...] [flags]", positionals=("dir",))


def run(words: Sequence[str]) -> None:
    flags = COMMAND.parse(words)
    folders = [Path(name).expanduser() for name in flags.dir]
    default = Path("comparison.html") if folders[1:] else folders[0] / "report.html"
    path = Path(flags.output).expanduser() if flags.output else default
    if path.suffix not in (".html", ".htm"):
        raise UserError(f"--output {path} must end in .html.")
    try:
        for folder in folders:
            _check_holds_a_run(folder)
        page = render(list(dict.fromkeys(folder.resolve() for folder in folders)))
    except OSError as error:
        raise UserError(
            f"{error.filename or folders[0]} can't be read ({error.strerror}). Check its permissions."
        ) from error
    try:
        write_atomically(path, page)
    except OSError as error:
        raise UserError(f"{path} can't be written ({error.strerror}). Name another file with --output.") from error
    print(printable(str(path)))


def _check_holds_a_run(folder: Path) -> None:
    if (folder / LOG).is_file() or (folder / ARGS).is_file():
        return
    near = [*sorted(folder.glob(f"*/{LOG}")), *folder.parent.glob(LOG)]
    hint = f"Did you mean {near[0].parent}?" if near else "Give the --output_dir of a run that has done a step."
    problem = f"has no {LOG}" if folder.is_dir() else "is no folder"
    raise UserError(f"{folder} {problem}. {hint}")

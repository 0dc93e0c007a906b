"""Writes options.md from the settings, so that it can't drift. Run `python docs/options.py` after changing a flag."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from hybrid_grpo.cli.main import COMMANDS
from hybrid_grpo.config.flags import CONFIG_HELP, Command, Flag, flags_of

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = f"""\
# Options

<!-- Written by `python docs/options.py`. Edit the flag's description in the code instead. -->

Flags are spelled as in ms-swift, and hyphens work in place of underscores. A `true|false` flag on its own is true.
A flag marked `...` takes several values. An empty default means that the flag is off, or is chosen as its
description says. "Planned" means chosen by the memory planner. `--dry_run` shows the chosen values.
`train` and `plan` also take [ms-swift's arguments](migrating.md#every-argument).

Every command also takes `--config FILE`: {CONFIG_HELP}.

    model: Qwen/Qwen3-0.6B
    dataset: [openai/gsm8k:main]
    reward_funcs: [accuracy, format]
    chat_template_kwargs: {{enable_thinking: false}}

A list given as a flag replaces the file's. Paths are relative to the working folder. An unknown key is an
error, but every command ignores the settings of `train` that it doesn't have. `args.json` also holds the values chosen
for its run, such as `max_steps`, the layout and the length limits: remove those keys when the data or hardware changes.
"""


def page() -> str:
    commands = [import_module(f"hybrid_grpo.cli.{name}").COMMAND for name in COMMANDS]
    shown: set[type] = set()  # a group is listed under the first command that has it
    return "\n".join([INTRODUCTION, *(line for command in commands for line in _section(command, shown))])


def _section(command: Command, shown: set[type]) -> Iterator[str]:
    flags = list(flags_of(command.model))
    groups = dict.fromkeys(flag.group for flag in flags)
    yield from [f"## {command.name}", "", f"    hybrid-grpo {command.name} {command.usage}", ""]
    if shared := [str(group.__doc__).partition(" (")[0] for group in groups if group in shown]:
        yield from [f"It takes these groups from above: {'; '.join(shared)}.", ""]
    for group in [group for group in groups if group not in shown]:
        shown.add(group)
        yield from [f"### {group.__doc__}", "", "| Flag | Value | Default | Meaning |", "| --- | --- | --- | --- |"]
        yield from (_row(command, flag) for flag in flags if flag.group is group)
        yield ""


def _row(command: Command, flag: Flag) -> str:
    names = [flag.name.upper()] if flag.name in command.positionals else [f"--{word}" for word in flag.spellings]
    required = flag.name in command.required or (flag.info.is_required() and flag.name not in command.defaults)
    cells = [
        ", ".join(f"`{name}`" for name in names),
        f"`{flag.metavar} ...`" if flag.is_list else f"`{flag.metavar}`",
        "required" if required else flag.default and f"`{flag.default}`",
        str(flag.info.description).replace("<", "&lt;"),
    ]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

"""The `hybrid-grpo` command."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from hybrid_grpo.runtime.errors import RankFailure, UserError, did_you_mean, show_error

COMMANDS = {"train": "train", "rlhf": "train"}  # to the module of hybrid_grpo.cli that has its run()
USAGE = """usage: hybrid-grpo COMMAND [flags]

commands:
  train (or rlhf)   train a model with GRPO; `hybrid-grpo train --help` lists the flags

NPROC_PER_NODE=N starts N ranks. `torchrun ... -m hybrid_grpo train ...` works too."""
INTERRUPTED_STATUS = 130


def main(argv: Sequence[str] | None = None) -> int:
    command, *words = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help", "--version"):
        print(version("hybrid-grpo") if command == "--version" else USAGE)
        return 0
    try:
        if command not in COMMANDS:
            problem = f"Unknown command {command}.{did_you_mean(command, COMMANDS)}" if command else "Give a command."
            raise UserError(f"{problem}\n{USAGE}")
        import_module(f"hybrid_grpo.cli.{COMMANDS[command]}").run(words)
    except (UserError, RankFailure) as error:
        return show_error(error)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return INTERRUPTED_STATUS
    return 0

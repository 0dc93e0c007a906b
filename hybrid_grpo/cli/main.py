"""The `hybrid-grpo` command."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from traceback import format_exception

from hybrid_grpo.errors import RankFailure, Stopped, UserError, did_you_mean, show, show_error

# Each name is a module of hybrid_grpo.cli that defines COMMAND and run().
COMMANDS = {
    "train": "train a model with GRPO (also called rlhf)",
    "plan": "estimate the memory per GPU and choose a parallel layout, from config.json alone",
    "eval": "sample and score a dataset with a model or checkpoint, without training",
    "score": "run rewards on a JSONL file of completions, with no model",
    "convert": "convert a checkpoint to or from Megatron's format, merge a LoRA adapter, or keep only the weights",
    "report": "write an offline HTML page about a finished or running job",
    "rollout": "run a vLLM rollout server on its own GPUs, for --vllm_mode server",
    "doctor": "check this machine or cluster: packages, GPUs, kernels, links and a tiny run",
}
ALIASES = {"rlhf": "train"}
USAGE = "\n".join(
    [
        "usage: hybrid-grpo COMMAND [flags]\n\ncommands:",
        *(f"  {name:9} {job}" for name, job in COMMANDS.items()),
        "  megatron  `megatron rlhf` and `megatron plan` take Megatron-SWIFT's flags and defaults",
        "\n`hybrid-grpo COMMAND --help` lists a command's flags.",
        "NPROC_PER_NODE=N starts N ranks. `torchrun ... -m hybrid_grpo train ...` works too.",
    ]
)
INTERRUPTED_STATUS = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Errors that the user can fix are shown without a traceback."""
    sys.excepthook = lambda kind, error, trace: show("".join(format_exception(error)).rstrip())
    command, *words = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help", "--version"):
        print(version("hybrid-grpo") if command == "--version" else USAGE)
        return 0
    command = ALIASES.get(command, command)
    try:
        if command not in (*COMMANDS, "megatron"):
            problem = f"Unknown command {command}.{did_you_mean(command, COMMANDS)}" if command else "Give a command."
            raise UserError(f"{problem}\n{USAGE}")
        import_module(f"hybrid_grpo.cli.{command}").run(words)
    except (UserError, RankFailure, Stopped) as error:
        return show_error(error)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return INTERRUPTED_STATUS
    return 0

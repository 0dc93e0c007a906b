"""`hybrid-grpo megatron rlhf` and `megatron plan`: `train` and `plan` with Megatron-SWIFT's flags and defaults."""

from collections.abc import Sequence
from dataclasses import replace

from hybrid_grpo.cli import plan, train
from hybrid_grpo.config.peers.megatron import Megatron
from hybrid_grpo.errors import UserError

RLHF = replace(train.COMMAND, name="megatron rlhf", peer=Megatron)
PLAN = replace(plan.COMMAND, name="megatron plan", peer=Megatron)
USAGE = """\
usage: hybrid-grpo megatron rlhf|plan [flags]

These are `train` and `plan` with Megatron-SWIFT's flags and defaults, which docs/migrating.md lists."""


def run(words: Sequence[str]) -> None:
    command, *flags = words or [""]
    if command == "rlhf":
        train.run(flags, RLHF)
    elif command == "plan":
        plan.run(flags, PLAN)
    elif command in ("-h", "--help"):
        print(USAGE)
    else:
        raise UserError(f"`megatron` must be followed by rlhf or plan.\n{USAGE}")

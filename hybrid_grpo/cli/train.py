"""`hybrid-grpo train`: check the job, then run it on every rank."""

import json
import os
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from pydantic import Field

from hybrid_grpo.cli.launch import launch, parse_on_every_rank
from hybrid_grpo.config.config_file import DRY_RUN_KEY
from hybrid_grpo.config.flags import Command
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed import stop
from hybrid_grpo.distributed.imports import importing
from hybrid_grpo.distributed.node import Node, rank_variables, started_by_launcher
from hybrid_grpo.errors import collect_notices, notify, printable, show
from hybrid_grpo.records import Prompt
from hybrid_grpo.reporting.terminal import redirect_stdout_to_stderr

if TYPE_CHECKING:
    from hybrid_grpo.distributed.world import World
    from hybrid_grpo.job import Job


_SHOWN_AT_EACH_END = 2000  # characters


def sample_prompt(prompt: Prompt) -> str:
    """Return a prompt for display in a dry run: shortened in the middle, and with control characters escaped."""
    text = prompt.text
    if (hidden := len(text) - 2 * _SHOWN_AT_EACH_END) > 0:
        text = f"{text[:_SHOWN_AT_EACH_END]}\n[{hidden:,} more characters]\n{text[-_SHOWN_AT_EACH_END:]}"
    return printable(f"--- the first prompt ({prompt.where}; {len(prompt.ids):,} tokens) ---\n{text}\n---")


class TrainFlags(SettingsGroup):
    """Dry run"""

    settings: Settings
    dry_run: bool = Field(
        False, description="check everything except the weights, print the settings as JSON, and exit"
    )


COMMAND = Command("train", TrainFlags, "--model M --dataset D --reward_funcs F [flags]", required=("dataset",))


def run(words: Sequence[str], command: Command[TrainFlags] = COMMAND) -> None:
    with stop.listening():
        with collect_notices() as notices:
            flags = parse_on_every_rank(command, words)
        if not started_by_launcher() or int(rank_variables()["RANK"]) == 0:
            for notice in notices:
                notify(notice)
        if not flags.dry_run:
            launch(flags.settings, _prepare, _preload, _train)
            return
    if started_by_launcher():
        variables = rank_variables()
        size = variables["WORLD_SIZE"]
        if int(variables["RANK"]) == 0:
            _dry_run(flags.settings, int(size), int(variables.get("LOCAL_WORLD_SIZE", size)))
    elif (node := Node.from_environment(os.environ)).index == 0:
        _dry_run(flags.settings, node.world_size, node.ranks)


def _dry_run(settings: Settings, world_size: int, local_ranks: int) -> None:
    with redirect_stdout_to_stderr():
        with importing():
            from hybrid_grpo.job import InMemory, check

        job = check(settings, world_size, local_ranks, InMemory(), dry_run=True)
    show(job.summary)
    show(sample_prompt(job.prompts[0]))
    data = {"rows": len(job.prompts), "prompt_tokens": int(job.prompts.lengths.sum())}
    print(json.dumps(job.settings.flat() | {DRY_RUN_KEY: data}, indent=2))


def _prepare(settings: Settings, world_size: int, local_ranks: int) -> "Job":
    with importing():
        from hybrid_grpo.job import prepare

    return prepare(settings, world_size, local_ranks)


def _preload(job: "Job") -> None:
    """Import the trainer and the sampler before the ranks are forked, so that they share this work."""
    with importing():
        import_module("hybrid_grpo.trainer")
    from hybrid_grpo.rollout.base import sampler_class

    sampler_class(job.settings.sampler)


def _train(world: "World", job: "Job") -> None:
    with importing():
        from hybrid_grpo.trainer import train

    train(world, job)

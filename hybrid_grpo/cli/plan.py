"""`hybrid-grpo plan`: the layout to use, its memory per GPU and its estimated step time, from config.json alone."""

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import AliasChoices, Field

from hybrid_grpo.config.flags import Command
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.node import Node
from hybrid_grpo.errors import UserError, collect_notices, notify, printable

if TYPE_CHECKING:
    from hybrid_grpo.planning.hardware import Cluster
    from hybrid_grpo.planning.planner import Plan


class PlanFlags(SettingsGroup):
    """Plan"""

    settings: Settings
    as_json: bool = Field(
        False, validation_alias=AliasChoices("json", "as_json"), description="print the plan as one JSON object"
    )


COMMAND = Command("plan", PlanFlags, "--model M --gpus N [train's flags]", defaults={"reward_funcs": ["accuracy"]})


def run(words: Sequence[str], command: Command[PlanFlags] = COMMAND) -> None:
    flags = command.parse(words)

    from hybrid_grpo.models.source import ModelSource
    from hybrid_grpo.planning.explain import full, refusal
    from hybrid_grpo.planning.planner import best_effort
    from hybrid_grpo.planning.resolve import resolve_without_data

    cluster, source = _cluster(flags.settings), ModelSource.open(flags.settings.model.model)
    source = source.quantized(flags.settings.model.quant_method)
    positions = source.config.max_position_embeddings
    with collect_notices() as notices:
        settings, prompt_tokens = resolve_without_data(flags.settings, source.spec, positions, cluster)
    plan = best_effort(settings, source.spec, cluster, prompt_tokens)
    runners_up = plan.runners_up()
    if flags.as_json:
        print(json.dumps(_figures(plan) | {"runners_up": [*map(_figures, runners_up)]}, indent=2))
    else:
        print(printable(full(plan.work, plan.estimate, plan.flags, [other.estimate for other in runners_up])))
    if plan.fits:
        notices += plan.notices
    for notice in notices:
        notify(notice)
    if not plan.fits:
        raise UserError(refusal(plan.work, plan.estimate))


def _cluster(asked: Settings) -> "Cluster":
    """Return the hardware to plan for: --gpus, else the ranks of NPROC_PER_NODE, else the visible GPUs."""
    from hybrid_grpo.distributed.world import gpu_count
    from hybrid_grpo.planning.hardware import Cluster

    hardware = asked.hardware
    if not hardware.gpus:
        node = Node.from_environment(os.environ) if os.environ.get("NPROC_PER_NODE") else Node(gpu_count())
        if not node.ranks:
            raise UserError("--gpus is required where no GPU is visible: the number of GPUs in the whole job.")
        per_node = hardware.gpus_per_node or node.ranks
        hardware = hardware.model_copy(update={"gpus": node.world_size, "gpus_per_node": per_node})
    return Cluster.of(hardware, 1, 1, dry_run=True)


def _figures(plan: "Plan") -> dict[str, Any]:
    """Return the plan as the JSON object that --json prints."""
    from hybrid_grpo.planning.explain import kv_cache_tokens
    from hybrid_grpo.planning.hardware import GIB
    from hybrid_grpo.planning.memory import checkpoint_bytes

    def gib(size: int) -> float:
        return round(size / GIB, 3)

    found, seconds = plan.estimate, plan.seconds
    return {
        "fits": plan.fits,
        "flags": plan.flags,
        "shared_weights": found.arrangement.shared and not found.arrangement.remote,
        "peak_gib": {phase: gib(parts.total) for phase, parts in found.phases.items()},
        "parts_gib": {
            phase: {name: gib(size) for name, size in vars(parts).items()} for phase, parts in found.phases.items()
        },
        "weights_gib": gib(found.weights),
        "kv_cache_tokens": kv_cache_tokens(plan.work, found),
        "host_gib": gib(found.host),
        "checkpoint_gib": gib(checkpoint_bytes(plan.work)),
        "gpu": plan.work.card.name,
        "estimated_step_seconds": round(seconds.total, 2),
        "estimated_seconds": {part: round(value, 2) for part, value in vars(seconds).items()},
    }

"""`hybrid-grpo rollout`: checks the command of a sampling server. The server itself is not built yet."""

import json
import sys
from collections.abc import Sequence

from pydantic import Field

from hybrid_grpo.config.compatibility import CompatibilitySettings
from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.config.flags import Command
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.runtime.errors import UserError

NO_SERVER = "This version has no sampling server"


class RolloutFlags(SettingsGroup):
    """Server"""

    model: str = Field(min_length=1, description="a Hugging Face model id, or a folder")
    dry_run: bool = Field(False, description="check the model and its split, print the settings as JSON, and stop")
    sampler: SamplerSettings
    compatibility: CompatibilitySettings


COMMAND = Command("rollout", RolloutFlags, "--model M --dry_run true [flags]")


def run(words: Sequence[str]) -> None:
    flags = COMMAND.parse(words)
    if not flags.dry_run:
        raise UserError(f"{NO_SERVER}. Give all the GPUs to `hybrid-grpo train`, which runs vLLM in every rank.")

    from hybrid_grpo.models.source import ModelSource
    from hybrid_grpo.planning.layouts import check_sampler_layout

    gpus = flags.sampler.vllm_tensor_parallel_size or 1
    check_sampler_layout(ModelSource.open(flags.model).architecture.dims, gpus, gpus)
    for notice in [f"{NO_SERVER}: a real run refuses to start.", *flags.compatibility.notices]:
        print(f"notice   {notice}", file=sys.stderr)
    print(json.dumps(flags.flat(), indent=2))

"""`hybrid-grpo rollout`: a rollout server, for a trainer with --vllm_mode server."""

import json
from collections.abc import Sequence

from hybrid_grpo.config.commands import RolloutSettings
from hybrid_grpo.config.engines import api_key
from hybrid_grpo.config.flags import Command
from hybrid_grpo.rollout.server.listening import bind, checked_address

COMMAND = Command("rollout", RolloutSettings, "--model M [--vllm_tensor_parallel_size N] [flags]")


def run(words: Sequence[str]) -> None:
    asked = COMMAND.parse(words)
    key = api_key(asked.api_key)
    checked_address(asked.host, asked.port, key)

    from hybrid_grpo.distributed.requirements import check_compiler
    from hybrid_grpo.distributed.world import gpu_count
    from hybrid_grpo.models.source import ModelSource
    from hybrid_grpo.planning.resolve import resolve_server

    if gpu_count():
        check_compiler()
    source = ModelSource.open(asked.model).quantized(asked.quant_method)
    settings = resolve_server(asked, source)
    if asked.dry_run:
        print(json.dumps(settings.flat(), indent=2))
        return
    with bind(asked.host, asked.port, key) as bound:
        from hybrid_grpo.resharding.initial_weights import StoredModel
        from hybrid_grpo.rollout.server.app import serve

        StoredModel.open(source)  # fetches the weights, and checks them against config.json
        serve(settings, source, bound, key)

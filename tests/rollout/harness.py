"""Builds either sampler inside a rank, and says what plain transformers computes."""

from dataclasses import replace
from importlib.util import find_spec
from math import prod

import pytest
import torch
import transformers

from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import sharded_layout, trainer_shard_specs
from hybrid_grpo.resharding.safetensors_io import WeightFiles
from hybrid_grpo.rollout.base import Request, SamplingOptions
from hybrid_grpo.rollout.hf_engine import TransformersSampler
from tests.support.tiny import STOP_IDS

needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
OPTIONS = SamplingOptions(max_tokens=12, temperature=0.7, top_p=1.0, top_k=0, stop_ids=tuple(STOP_IDS))
PROMPTS = [(7,), tuple(range(20, 29)), tuple(range(100, 141))]  # the last is longer than two cache blocks


def build(world, engine, folder, tp_size=1, dtype=torch.float32, kv_cache_bytes=2**22, sleep_level=0, **parts):
    """`parts` are `shared` and `lora`."""
    source = ModelSource.open(str(folder))
    if engine == "transformers":
        return TransformersSampler(source, dtype, world, **parts)
    from hybrid_grpo.rollout.vllm.engine import VllmSampler

    settings = SamplerSettings(vllm_tensor_parallel_size=tp_size)
    return VllmSampler(source, dtype, world, settings, 96, kv_cache_bytes, sleep_level=sleep_level, **parts)


def trainer_weights(world, spec, tp_size, dtype):
    """Parameters that are views of one flat buffer, as under Megatron's DDP."""
    layout = sharded_layout(spec, trainer_shard_specs(spec, world.size, tp_size, 1))
    shapes = layout.local_shapes[world.rank]
    sizes = [prod(shape) for shape in shapes.values()]
    parts = torch.zeros(sum(sizes), dtype=dtype, device=world.device).split(sizes)
    tensors = {name: torch.nn.Parameter(part.view(shapes[name])) for name, part in zip(shapes, parts, strict=True)}
    return Weights(layout, world.rank, tensors)


def write(world, weights, folder):
    WeightFiles.open(folder, ModelSource.open(str(folder)).spec).load_into(weights, world, 2**20)


def load(world, sampler, folder, version=0):
    write(world, sampler.weights, folder)
    sampler.weights_changed(version)


def requests(copies=2, first_seed=0, **changes):
    options = replace(OPTIONS, **changes)
    prompts = [prompt for prompt in PROMPTS for _ in range(copies)]
    return [Request(number, prompt, first_seed + number, options) for number, prompt in enumerate(prompts)]


def error_of(function, *args):
    """What a rank can send back of an exception."""
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def reference_logprobs(model, request, response):
    """[completion tokens, vocab], from one pass with no cache."""
    logits = model(torch.tensor([request.prompt_ids + response.ids])).logits[0, len(request.prompt_ids) - 1 : -1]
    return (logits / (request.options.temperature or 1)).log_softmax(-1)


def largest_error(model, asked, responses):
    errors = [
        reference_logprobs(model, request, response)[range(len(response.ids)), response.ids]
        - torch.tensor(response.logprobs)
        for request, response in zip(asked, responses, strict=True)
    ]
    return torch.cat(errors).abs().max().item()


def count_scheduled_tokens(sampler):
    """Return a list to which each later step of vLLM adds the number of tokens that it computes."""
    scheduler, counts = sampler._engine.engine_core.engine_core.scheduler, []
    schedule = scheduler.schedule

    def counting(*args, **kwargs):
        scheduled = schedule(*args, **kwargs)
        counts.append(scheduled.total_num_scheduled_tokens)
        return scheduled

    scheduler.schedule = counting
    return counts

"""Puts the sampler's choices of experts into packed sequences. A prompt is shared only as far as its routes agree."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from hybrid_grpo.config.engines import VLLM_BLOCK_TOKENS
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.parallel.packing import Example, PackedSequence, RoutedSample
from hybrid_grpo.records import Sample

OWN_CHOICE = -1  # for padding, and for tokens that no sampler has read


def without_routes(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples without their routes, for a model that chooses its own experts."""
    return [replace(sample, completion=replace(sample.completion, routes=None)) for sample in samples]


def with_routes(examples: Sequence[Example]) -> list[Example]:
    """Return the examples with their routes attached.

    Where a group's routes differ at the end of its prompt, that end becomes the start of each completion.
    """
    found: list[Example] = []
    for prompt_ids, group in groupby(examples, key=lambda example: example.prompt_ids):
        members = [(example, _routes_by_token(example)) for example in group]
        prompts = [routes[: len(prompt_ids)] for _, routes in members if routes is not None]
        differs = np.flatnonzero((np.array(prompts) != prompts[0]).any(axis=(0, 2))).tolist() if prompts else []
        last_block = max(len(prompt_ids) - VLLM_BLOCK_TOKENS, 1)  # which vLLM computes again for each request
        shared = next((at for at in differs if at >= last_block), len(prompt_ids))
        found += [example if routes is None else _attach_routes(example, routes, shared) for example, routes in members]
    return found


def packed_routes(packed: PackedSequence, spec: ModelSpec) -> Tensor | None:
    """Return a packed sequence's routes on the CPU, [tokens, layers, experts per token], or None if it has none."""
    if spec.experts is None or not any(isinstance(example, RoutedSample) for example, _ in packed.spans):
        return None
    own = torch.full((len(spec.layers), spec.experts.per_token), OWN_CHOICE, dtype=torch.int16)
    dtype = np.min_scalar_type(spec.experts.count - 1)

    def routes(example: Example) -> Tensor:
        if not isinstance(example, RoutedSample):
            return own.expand(len(example.prompt_ids) + len(example.ids), -1, -1)
        return torch.from_numpy(np.frombuffer(example.routes, dtype).astype(np.int16)).view(-1, *own.shape)

    return packed.pack_values(routes, own)


def _routes_by_token(example: Example) -> np.ndarray | None:
    """Return the example's routes as [tokens, bytes], or None."""
    if not isinstance(example, Sample) or example.completion.routes is None:
        return None
    return np.frombuffer(example.completion.routes, np.uint8).reshape(len(example.prompt_ids + example.ids) - 1, -1)


def _attach_routes(example: Example, routes: np.ndarray, shared: int) -> RoutedSample:
    prompt_ids, end = example.prompt_ids[:shared], example.prompt_ids[shared:]
    mask = (False,) * len(end) + example.loss_mask
    return RoutedSample(prompt_ids, end + example.ids, mask, routes.data, routes[:shared].tobytes())

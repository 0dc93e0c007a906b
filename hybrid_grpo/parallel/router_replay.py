"""Puts the sampler's choices of experts into packed sequences. A prompt is shared only as far as its routes agree."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hybrid_grpo.arrays import Array
from hybrid_grpo.distributed.holders import completion_of, routes_by_token, summaries_of
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.parallel.packing import Example, PackedSequence, RoutedSample
from hybrid_grpo.records import Sample, SFTExample

OWN_CHOICE = -1  # for padding, and for tokens that no sampler has read


def without_routes(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples without their routes, for a model that chooses its own experts."""
    found = list(samples)
    for index, sample in enumerate(samples):
        summary = sample.completion.summary
        if sample.completion.routes is not None or (summary and summary.routed_prompt):
            summary = summary and summary._replace(routed_prompt=None)
            found[index] = replace(sample, completion=replace(sample.completion, routes=None, summary=summary))
    return found


def with_routes(examples: Sequence[Sample | SFTExample]) -> list[Example]:
    """Return the examples with the routes that this rank has attached.

    Where a group's routes differ at the end of its prompt, that end becomes the start of each completion.
    """
    found: list[Example] = list(examples)
    if any(isinstance(example, Sample) and example.completion.routes for example in examples):
        for index, (example, summary) in enumerate(zip(examples, summaries_of(examples), strict=True)):
            routes = routes_by_token(summary.prompt.tokens, completion_of(example))
            if routes is not None and summary.routed_prompt:
                found[index] = _attach_routes(example, routes, summary.routed_prompt.tokens)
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


def _attach_routes(example: Example, routes: np.ndarray, shared: int) -> RoutedSample:
    prompt_ids, end = example.prompt_ids[:shared], example.prompt_ids[shared:]
    ids, mask = Array.of("i", end, example.ids), Array.of("B", bytes(len(end)), example.loss_mask)
    return RoutedSample(prompt_ids, ids, mask, routes.data, routes[:shared].tobytes())

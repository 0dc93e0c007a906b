"""PyTorch replacements for the C++ bookkeeping operators of vLLM's CPU model runner.

They rely on the names and argument orders in the private `vllm._cpu_ops`, and on the runner looking them up there at
each call. A request has a `row` in the batch and a `slot` in the runner's tables. `slots` maps rows to slots, and
`query_start_loc` holds where each row's tokens start in the flattened batch.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from vllm import _cpu_ops
from vllm.model_executor.layers import utils as linear_dispatch

from hybrid_grpo.rollout.sampling import sample_tokens


def install() -> None:
    """Replace vLLM's compiled operators with those of this module."""
    for op in (
        gather_block_table_cpu,
        compute_slot_mapping_cpu,
        prepare_prefill_inputs_cpu,
        prepare_pos_seq_lens_cpu,
        combine_sampled_and_draft_tokens_cpu,
        gumbel_sample_cpu,
        post_update_cpu,
    ):
        if not hasattr(_cpu_ops, op.__name__):
            raise RuntimeError(f"This vLLM has no {op.__name__}. Install the version that hybrid-grpo pins.")
        setattr(_cpu_ops, op.__name__, op)
    # Relies on this being the only way to a compiled matrix product. It checks the CPU instead of the platform,
    # and with AMX it would repack small bfloat16 weights.
    linear_dispatch.check_cpu_sgl_kernel = lambda *shape_and_dtype: False
    # With AVX-512, vLLM would repack a bfloat16 convolution if it finds this compiled operator.
    vars(_cpu_ops).pop("causal_conv1d_weight_pack", None)


def gather_block_table_cpu(table: Tensor, out: Tensor, slots: Tensor, block_counts: Tensor, padded_rows: int) -> None:
    """Copy each row's cache block ids into `out`, which the caller has zeroed."""
    for row, (slot, count) in enumerate(zip(slots.tolist(), block_counts[slots].tolist(), strict=True)):
        out[row, :count] = table[slot, :count]


def compute_slot_mapping_cpu(
    table: Tensor,
    out: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block: int,
    enabled: bool,
    pad: int,
) -> None:
    """Compute where in the cache each token's key and value go."""
    out.fill_(pad)
    if enabled:
        owners = slots.repeat_interleave(_query_lengths(slots, query_start_loc))
        places = positions[: len(owners)]
        out[: len(owners)] = table[owners, places // block].long() * block + places % block


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    lookahead: Tensor,  # read only by speculative decoding
    slots: Tensor,
    query_start_loc: Tensor,
    tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """Copy the next chunk of every unfinished prefill: a prompt and, after a preemption, its completion so far."""
    for slot, start, end in _spans(slots, query_start_loc):
        done = int(computed[slot])
        if done < prefill_lengths[slot]:
            input_ids[start:end] = tokens[slot, done : done + end - start]


def prepare_pos_seq_lens_cpu(
    slots: Tensor, query_start_loc: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    """Compute each token's position, and each row's length after this step."""
    query_lengths = _query_lengths(slots, query_start_loc)
    shifts = (computed[slots] - query_start_loc[: len(slots)]).repeat_interleave(query_lengths)
    positions[: len(shifts)] = torch.arange(len(shifts)) + shifts
    lengths[: len(slots)] = computed[slots] + query_lengths
    lengths[len(slots) :] = 0


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    query_start_loc: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    drafts: Tensor,
    cu_num_logits: Tensor,
    logit_count: int,
    new_tokens: int,
) -> Tensor:
    """Feed each decoding row its last token, and return the indices of the tokens that need logits."""
    if logit_count != len(slots) or new_tokens != 1:
        raise NotImplementedError("vLLM on a CPU samples one token per request and step.")
    ends = query_start_loc[1 : len(slots) + 1].long() - 1
    decoding = lengths[: len(slots)] > prefill_lengths[slots]
    input_ids[ends[decoding]] = last_sampled[slots[decoding], 0].to(input_ids.dtype)
    return ends


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    drafting: bool,
    float64: bool,
) -> Tensor:
    """Sample as the transformers sampler does, so that on a CPU both samplers give the same tokens for a seed."""
    if apply_temperature or drafting:
        raise NotImplementedError("vLLM on a CPU does not support drafts.")
    rows = zip(seeds[slots].tolist(), temperatures[slots].tolist(), strict=True)
    return sample_tokens(logits, [seed if temperature else None for seed, temperature in rows], positions.tolist())


def post_update_cpu(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,  # 0 for a row in the middle of its prefill
    rejected_counts: Tensor,  # of drafts, so 0
    query_start_loc: Tensor,
    tokens: Tensor,
    total_lengths: Tensor,
) -> None:
    """Record what the step computed and sampled."""
    computed[slots] += _query_lengths(slots, query_start_loc)
    grew = sampled_counts[: len(slots)] > 0
    grown, new = slots[grew], sampled[grew, 0]
    last_sampled[grown, 0] = new
    tokens[grown, total_lengths[grown]] = new.to(tokens.dtype)
    total_lengths[grown] += 1
    if token_counts is not None:
        token_counts[grown, new] += 1


def _query_lengths(slots: Tensor, query_start_loc: Tensor) -> Tensor:
    return query_start_loc[: len(slots) + 1].diff()


def _spans(slots: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int]]:
    bounds = query_start_loc[: len(slots) + 1].tolist()
    return zip(slots.tolist(), bounds[:-1], bounds[1:], strict=True)

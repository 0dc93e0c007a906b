"""PyTorch forms of vLLM's compiled operators."""

import ctypes
from itertools import pairwise

import torch
import torch.nn.functional as F

from tests.support.simulated_gpu.tensors import kernel
from tests.support.simulated_gpu.torch_kernels import HALF_DTYPES, attention_scores, by_head


@kernel("_C::get_cuda_view_from_cpu_tensor")
def unified_memory_view(tensor):
    """Return a second storage over the same memory, which then counts as the GPU's."""
    storage = tensor.untyped_storage()
    memory = (ctypes.c_byte * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


@kernel("_C::weak_ref_tensor")
def weak_ref_tensor(tensor):
    return tensor.detach()


@kernel("_C::rms_norm")
def rms_norm(out, x, weight, epsilon):
    out.copy_(F.rms_norm(x.float(), x.shape[-1:], eps=epsilon).to(x.dtype) * weight)


@kernel("_C::fused_add_rms_norm")
def fused_add_rms_norm(x, residual, weight, epsilon):
    rms_norm(x, residual.add_(x), weight, epsilon)


@kernel("_C::silu_and_mul")
def silu_and_mul(out, x, *options):
    gate, up = x.chunk(2, dim=-1)
    out.copy_(F.silu(gate) * up)


@kernel("_C::gelu_tanh_and_mul")
def gelu_tanh_and_mul(out, x):
    gate, up = x.chunk(2, dim=-1)
    out.copy_(F.gelu(gate, approximate="tanh") * up)


@kernel("_C::rotary_embedding")
def rotary_embedding(positions, query, key, head_size, cos_sin, is_neox):
    assert is_neox and cos_sin.shape[1] == head_size
    cos, sin = cos_sin[positions.flatten(), None].float().chunk(2, dim=-1)
    for x in (query, key):
        first, second = x.reshape(len(cos), -1, head_size).float().chunk(2, dim=-1)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).view(x.shape))


@kernel("_C::vocab_parallel_embedding")
def vocab_parallel_embedding(out, ids, weight, start, end, *added_vocabulary):
    is_here = (start <= ids) & (ids < end)
    out.copy_(torch.where(is_here[..., None], weight[((ids - start) * is_here).long()], 0).view(out.shape))


@kernel("_C::per_token_group_fp8_quant")
def quantize_groups(x, out, scales, group_size, eps=1e-10, *options):
    groups = x.float().unflatten(-1, (-1, group_size))
    scales.copy_(groups.abs().amax(-1).clamp(min=eps) / 448)
    out.copy_((groups / scales[..., None]).clamp(-448, 448).flatten(-2))


@kernel("_C::dynamic_per_token_scaled_fp8_quant")
def quantize_tokens(out, x, scales, upper_bound):
    quantize_groups(x, out, scales, x.shape[-1])


@kernel("_C::silu_and_mul_per_block_quant")
def silu_and_mul_and_quantize(out, x, scales, group_size, *options):
    gate, up = x.float().chunk(2, dim=-1)
    quantize_groups(F.silu(gate) * up, out, scales, group_size)


@kernel("_C::cutlass_scaled_mm")
def scaled_mm(out, a, b, a_scales, b_scales, bias):
    """Checks the layouts that CUTLASS demands: `b` by columns, and with blocks also both scales."""
    assert a.dtype == b.dtype == torch.float8_e4m3fn and a_scales.dtype == b_scales.dtype == torch.float32
    assert a.stride(1) == b.stride(0) == 1 and b.stride(1) % 16 == out.stride(0) % 16 == 0
    if (a_scales.numel(), b_scales.numel()) == (len(a), b.shape[1]):
        assert a_scales.is_contiguous() and b_scales.is_contiguous()
        b_scales = b_scales.view(1, -1)
    else:
        assert a_scales.T.is_contiguous() and b_scales.T.is_contiguous() and bias is None
        assert a_scales.shape == (len(a), len(b) // 128) and b_scales.shape == (len(b) // 128, b.shape[1] // 128)
    a, b = (
        x.float() * torch.kron(scales.contiguous(), torch.ones(len(x) // len(scales), x.shape[1] // scales.shape[1]))
        for x, scales in ((a, a_scales), (b, b_scales))
    )
    out.copy_(a @ b + (0 if bias is None else bias))


@kernel("_C_cache_ops::reshape_and_cache_flash")
def write_kv_cache(key, value, key_cache, value_cache, slots, cache_dtype, *scales):
    assert cache_dtype == "auto"
    block, is_real = key_cache.shape[1], slots >= 0
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[is_real] // block, slots[is_real] % block] = new[: len(slots)][is_real]


@kernel("_vllm_fa3_C::get_scheduler_metadata")
def get_scheduler_metadata(*args):
    return torch.zeros(1, dtype=torch.int32)


@kernel("_vllm_fa3_C::fwd")
def paged_flash_attention(*values):
    names = (argument.name for argument in torch.ops._vllm_fa3_C.fwd.default._schema.arguments)
    args = dict(zip(names, values, strict=False))
    q, key_cache, value_cache, out = args["q"], args["k"], args["v"], args["out"]
    block = key_cache.shape[1]
    assert q.dtype == key_cache.dtype and q.dtype in HALF_DTYPES and block % 16 == 0
    assert not args["softcap"]
    sequences = zip(
        pairwise(args["cu_seqlens_q"].tolist()), args["seqused_k"].tolist(), args["page_table"], strict=True
    )
    for (start, end), length, blocks in sequences:
        if start < end and length:
            positions = torch.arange(length)
            k, v = (cache[blocks[positions // block].long(), positions % block] for cache in (key_cache, value_cache))
            scores = attention_scores(q[start:end], k, args["is_causal"], args["softmax_scale"])
            if (window := args["window_size_left"]) >= 0:
                scores.masked_fill_(positions < positions[start - end :, None] - window, -torch.inf)
                v[: max(length - (end - start) - window, 0)] = 0  # blocks that left the window are never read
            weights = scores.softmax(-1)
            out[start:end] = (weights @ by_head(v, q.shape[1])).transpose(0, 1)
    return out, *(torch.empty(0) for _ in range(3))


@kernel("_moe_C::topk_softmax")
def topk_softmax(weights, ids, token_expert_indices, logits, renormalize, *options):
    top, chosen = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(top / top.sum(-1, keepdim=True) if renormalize else top)
    ids.copy_(chosen)


@kernel("_moe_C::moe_align_block_size")
def moe_align_block_size(ids, experts, block, sorted_ids, block_experts, padded_count, expert_map=None, scatter=None):
    """Sort the (token, choice) pairs by expert, and pad each expert's pairs to whole blocks.

    With `expert_map`, the experts get their local indices, and the pairs of other ranks' experts are left out.
    """
    assert scatter is None
    ids = ids if expert_map is None else expert_map[ids]
    sorted_ids.fill_(ids.numel())
    block_experts.fill_(-1)
    used = 0
    for expert in range(experts):
        (pairs,) = (ids.flatten() == expert).nonzero(as_tuple=True)
        blocks = -(-len(pairs) // block)
        sorted_ids[used * block :][: len(pairs)] = pairs
        block_experts[used : used + blocks] = expert
        used += blocks
    padded_count.fill_(used * block)


@kernel("_moe_C::moe_sum")
def moe_sum(by_expert, out, ids=None, expert_map=None):
    if expert_map is not None:  # the other rows were never written
        by_expert = by_expert.masked_fill(expert_map[ids][..., None] < 0, 0)
    out.copy_(by_expert.float().sum(1))

"""PyTorch forms of torch's operators that only CUDA has. Each checks what the real kernel demands."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from tests.support.simulated_gpu.tensors import kernel

HALF_DTYPES = (torch.bfloat16, torch.float16)
LSE_MULTIPLE = 32


def by_head(tensor, heads):
    """[tokens, kv_heads, d] as [heads, tokens, d] in float32."""
    return tensor.float().repeat_interleave(heads // tensor.shape[1], dim=1).transpose(0, 1)


def attention_scores(q, k, is_causal, scale):
    """Return [heads, queries, keys]. As in FlashAttention, the last query is aligned with the last key."""
    scores = by_head(q, q.shape[1]) @ by_head(k, q.shape[1]).mT * scale
    hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
    return scores.masked_fill(hidden, -torch.inf) if is_causal else scores


def _sequences(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k):
    """Check FlashAttention's arguments, and return each sequence's slices of the queries and of the keys."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in HALF_DTYPES
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert q.shape[2] % 8 == 0 and q.shape[2] <= 256 and q.shape[1] % k.shape[1] == 0
    assert all(x.stride(2) == 1 and x.stride(0) % 8 == 0 and x.storage_offset() % 8 == 0 for x in (q, k, v))
    assert cu_seqlens_q[-1] == len(q) and cu_seqlens_q.diff().max() <= max_q
    assert cu_seqlens_k[-1] == len(k) and cu_seqlens_k.diff().max() <= max_k
    bounds = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return [(slice(*queries), slice(*keys)) for queries, keys in bounds]


@kernel("aten::_flash_attention_forward")
def flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug_mask, *, scale):
    assert not dropout and not debug_mask
    heads = q.shape[1]
    output, lse = torch.empty_like(q), torch.empty(heads, len(q), dtype=torch.float32)
    for queries, keys in _sequences(q, k, v, cu_q, cu_k, max_q, max_k):
        scores = attention_scores(q[queries], k[keys], is_causal, scale)
        lse[:, queries] = scores.logsumexp(-1)
        output[queries] = (scores.softmax(-1) @ by_head(v[keys], heads)).transpose(0, 1)
    return output, lse, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), q.new_empty(0)


@kernel("aten::_flash_attention_backward")
def flash_backward(upstream, q, k, v, output, lse, cu_q, cu_k, max_q, max_k, dropout, is_causal, *rng_state, scale):
    heads = q.shape[1]
    assert lse.shape == (heads, len(q)) and lse.dtype == torch.float32 and lse.is_contiguous()
    assert upstream.dtype == output.dtype == q.dtype

    def by_kv_head(gradient):
        return gradient.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)

    q_grad, k_grad, v_grad = (torch.empty_like(x) for x in (q, k, v))
    for queries, keys in _sequences(q, k, v, cu_q, cu_k, max_q, max_k):
        weights = (attention_scores(q[queries], k[keys], is_causal, scale) - lse[:, queries, None]).exp()
        above = by_head(upstream[queries], heads)
        mean = (above * by_head(output[queries], heads)).sum(-1, keepdim=True)
        scores_grad = weights * (above @ by_head(v[keys], heads).mT - mean) * scale
        q_grad[queries] = (scores_grad @ by_head(k[keys], heads)).transpose(0, 1)
        k_grad[keys] = by_kv_head(scores_grad.mT @ by_head(q[queries], heads))
        v_grad[keys] = by_kv_head(weights.mT @ above)
    return q_grad, k_grad, v_grad


@kernel("aten::_scaled_dot_product_efficient_attention")
def efficient_forward(q, k, v, bias, with_lse, dropout=0.0, is_causal=False, *, scale=None):
    """Tensors are [batch, heads, tokens, d]. The kernel has no grouped queries, and pads its log-sum-exp."""
    assert q.shape[1] == k.shape[1] and bias is None and not dropout
    output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, scale=scale)
    padded = F.pad(lse, (0, -q.shape[2] % LSE_MULTIPLE), value=torch.nan)
    return output, padded, *(torch.empty((), dtype=torch.int64) for _ in range(2))


@kernel("aten::_scaled_dot_product_efficient_attention_backward")
def efficient_backward(upstream, q, k, v, bias, output, lse, seed, offset, dropout, wanted, is_causal=False, *, scale):
    assert q.shape[1] == k.shape[1] and lse.shape[2] % LSE_MULTIPLE == 0 and lse.is_contiguous()
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return *backward(upstream, q, k, v, output, lse[..., : q.shape[2]], 0.0, is_causal, scale=scale), None


@kernel("aten::mm.dtype", "aten::mm.dtype_out")
def mm_in_float32(left, right, out_dtype, *, out=None):
    assert left.dtype == right.dtype and left.dtype in HALF_DTYPES and out_dtype == torch.float32
    return torch.mm(left.float(), right.float(), out=out)


@kernel("aten::addmm.dtype", "aten::addmm.dtype_out")
def addmm_in_float32(total, left, right, out_dtype, **options):
    assert left.dtype == right.dtype and left.dtype in HALF_DTYPES and out_dtype == torch.float32
    return torch.addmm(total.float(), left.float(), right.float(), **options)


def install():
    """Importing this module has registered the kernels."""

"""Runs the Triton kernels and the packed attention once, against float64 autograd on the CPU."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hybrid_grpo.doctor.checks import CheckContext, CheckResult
from hybrid_grpo.parallel.context_parallel import Segment, plan_attention, zigzag_split
from hybrid_grpo.parallel.model.attention import packed_attention
from hybrid_grpo_kernels.experts import permute, sort_by_expert, unpermute, weighted_swiglu
from hybrid_grpo_kernels.fused_loss import Head, fused_linear_loss, token_stats
from hybrid_grpo_kernels.objectives import ClippedLoss
from hybrid_grpo_kernels.rope import rotate
from hybrid_grpo_kernels.swiglu import swiglu

LIMITS = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # the largest relative error that passes
TOKENS, HIDDEN, VOCAB = 40, 64, 300  # none is a multiple of a tile's size
TEMPERATURE, CLIP, BETA = 0.7, 0.2, 0.1
PROMPT, COMPLETIONS, HEADS, KV_HEADS, HEAD_DIM = 21, (9, 14), 4, 2, 64


def check_kernels(context: CheckContext) -> Iterator[CheckResult]:
    """Yield the errors of the loss, attention and layer kernels, in each dtype that the device trains in."""
    device = context.world.device
    dtypes = list(LIMITS) if device.type == "cuda" else [torch.float32]
    comparisons = {"loss": _compare_loss, "attention": _compare_attention, "layers": _compare_layers}
    for dtype in dtypes:
        for subject, compare in comparisons.items():
            torch.manual_seed(0)
            errors = {name: _relative_error(*pair) for name, pair in compare(device, dtype).items()}
            title = f"{subject} in {str(dtype).removeprefix('torch.')}"
            yield CheckResult.of_errors(title, errors, dict.fromkeys(errors, LIMITS[dtype]))


def _compare_loss(device: torch.device, dtype: torch.dtype) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the fused loss's outputs and gradients, each paired with its reference."""
    hidden, weight = torch.randn(TOKENS, HIDDEN).to(dtype), (torch.randn(VOCAB, HIDDEN) / 8).to(dtype)
    targets, advantages, weights = torch.randint(VOCAB, (TOKENS,)), torch.randn(TOKENS), torch.rand(TOKENS)
    exact = [each.double().requires_grad_() for each in (hidden, weight)]
    all_logprobs = torch.log_softmax(exact[0] @ exact[1].T / TEMPERATURE, dim=-1)
    logprobs = all_logprobs[range(TOKENS), targets]
    # Ratios on both sides of the clip, and none so near it that rounding could change its side.
    old = logprobs.detach().float() + torch.tensor([-0.5, -0.05, 0.05, 0.5]).repeat(TOKENS // 4)
    reference = old + torch.randn(TOKENS) / 4
    ratio, log_ratio = (logprobs - old).exp(), reference - logprobs
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    losses = weights * (BETA * (log_ratio.exp() - log_ratio - 1) - gain)

    advantages, weights, old, reference = (each.to(device) for each in (advantages, weights, old, reference))
    inputs = hidden.to(device), Head(weight.to(device), temperature=TEMPERATURE, backend="triton"), targets.to(device)
    weight_grad = torch.zeros(VOCAB, HIDDEN, device=device)
    result = fused_linear_loss(*inputs, ClippedLoss(advantages, weights, old, reference, CLIP, CLIP, BETA), weight_grad)
    return {
        "log-probabilities": (token_stats(*inputs).logprobs, logprobs),
        "entropy": (result.entropy, -(all_logprobs.exp() * all_logprobs).sum(-1)),
        "losses": (result.losses, losses),
        "gradients": (_flatten([result.hidden_grad, weight_grad]), _flatten(torch.autograd.grad(losses.sum(), exact))),
    }


def _compare_attention(device: torch.device, dtype: torch.dtype) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the packed attention's output and gradients, each paired with its reference."""
    segments = (Segment(PROMPT), *(Segment(length, parent=0) for length in COMPLETIONS))
    owner = torch.repeat_interleave(torch.tensor([segment.length for segment in segments]))
    visible = ((owner[:, None] == owner) | (owner == 0)).tril()
    *values, upstream = (torch.randn(len(owner), n, HEAD_DIM).to(dtype) for n in (HEADS, KV_HEADS, KV_HEADS, HEADS))
    exact = [each.double().requires_grad_() for each in values]
    query, key, value = (each.repeat_interleave(HEADS // each.shape[1], dim=1).transpose(0, 1) for each in exact)
    scores = (query @ key.mT / HEAD_DIM**0.5).masked_fill(~visible, -torch.inf)
    expected = (scores.softmax(-1) @ value).transpose(0, 1)

    q, k, v = (each.to(device, copy=True).requires_grad_() for each in values)
    output = packed_attention(q, k, v, plan_attention(segments, zigzag_split(segments, 1), 0, device))
    gradients = torch.autograd.grad(output, (q, k, v), upstream.to(device))
    return {
        "output": (output, expected),
        "gradients": (_flatten(gradients), _flatten(torch.autograd.grad(expected, exact, upstream.double()))),
    }


def _compare_layers(device: torch.device, dtype: torch.dtype) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the output and input gradient of SwiGLU, RoPE and the experts' kernels, each paired with its reference."""
    values, angles = torch.randn(TOKENS, HEADS, HEAD_DIM).to(dtype), 9 * torch.rand(TOKENS, HEAD_DIM // 2)
    inputs, exact = values.to(device, copy=True).requires_grad_(), values.double().requires_grad_()
    (first, second), cos, sin = exact.chunk(2, dim=-1), angles.cos()[:, None], angles.sin()[:, None]
    token_rows, _ = sort_by_expert(torch.randint(5, (TOKENS, 2), device=device), experts=5)
    weights = torch.rand(TOKENS, 2)
    rows = permute(inputs[:, 0], weights.to(device), token_rows, "triton")
    outputs = {
        "SwiGLU": (swiglu(inputs, "triton"), first * first.sigmoid() * second),
        "experts": (
            unpermute(weighted_swiglu(*rows, "triton"), token_rows, "triton")[:, None],
            (first * first.sigmoid() * second)[:, :1] * weights.sum(1).view(-1, 1, 1),
        ),
        "rotary": (
            rotate(inputs, torch.cat([cos, sin], dim=-1)[:, 0].to(device), "triton"),
            torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1),
        ),
    }

    def with_gradient(output: Tensor, leaf: Tensor) -> Tensor:
        upstream = values.flip(0)[:, : output.shape[1], : output.shape[2]].to(output)
        return _flatten([output, *torch.autograd.grad(output, leaf, upstream)])

    return {name: (with_gradient(ours, inputs), with_gradient(plain, exact)) for name, (ours, plain) in outputs.items()}


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().cpu().double() for tensor in tensors])


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()

"""Compares the packed gated delta net with a loop over each whole sequence's tokens."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F

from hybrid_grpo.parallel.context_parallel import Segment

KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, WIDTH = 2, 4, 32, 16, 4
SECTIONS = [KEY_HEADS * KEY_DIM, KEY_HEADS * KEY_DIM, VALUE_HEADS * VALUE_DIM]
# Prompts that are shorter than the convolution, and one that is longer than a chunk of the recurrence. Then padding.
SEGMENTS = [
    *(Segment(1), Segment(5, 0)),
    *(Segment(70), Segment(1, 2), Segment(66, 2)),
    *(Segment(2), Segment(2, 5)),
    Segment(3),
]


def token_by_token(qkv, conv_weight, log_decay, beta):
    """One sequence, from a state of zero."""
    state, outputs = qkv.new_zeros(VALUE_HEADS, KEY_DIM, VALUE_DIM), []
    for t in range(len(qkv)):
        taps = [qkv[t - back] * conv_weight[:, -1 - back] for back in range(min(WIDTH, t + 1))]
        q, k, v = F.silu(sum(taps)).split(SECTIONS)
        q, k = (x.view(KEY_HEADS, KEY_DIM).repeat_interleave(VALUE_HEADS // KEY_HEADS, dim=0) for x in (q, k))
        q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        state = state * log_decay[t, :, None, None].exp()
        error = v.view(VALUE_HEADS, VALUE_DIM) - torch.einsum("hk,hkv->hv", k, state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], k, error)
        outputs.append(torch.einsum("hk,hkv->hv", q, state) / KEY_DIM**0.5)
    return torch.stack(outputs)


def unpacked(qkv, conv_weight, log_decay, beta):
    """Each completion after its own copy of its prompt."""
    own = [list(range(*ends)) for ends in pairwise(accumulate((each.length for each in SEGMENTS), initial=0))]
    outputs = []
    for segment, tokens in zip(SEGMENTS, own, strict=True):
        whole = tokens if segment.parent is None else own[segment.parent] + tokens
        outputs.append(token_by_token(qkv[whole], conv_weight, log_decay[whole], beta[whole])[-segment.length :])
    return torch.cat(outputs)


def relative_errors(device, dtype):
    """Return the errors of the output and of each input's gradient, against float64."""
    from hybrid_grpo.parallel.model.delta_net import DeltaNetPlan, mix_tokens

    torch.manual_seed(0)
    tokens = sum(segment.length for segment in SEGMENTS)
    inputs = {
        "qkv": torch.randn(tokens, sum(SECTIONS)).to(dtype),
        "conv_weight": (0.5 * torch.randn(sum(SECTIONS), WIDTH)).to(dtype),
        "log_decay": -0.05 * torch.rand(tokens, VALUE_HEADS),  # slow, so that a lost state shows
        "beta": torch.rand(tokens, VALUE_HEADS).to(dtype),
    }
    upstream = torch.randn(tokens, VALUE_HEADS, VALUE_DIM).to(dtype)

    def with_gradients(function, place):
        leaves = [place(tensor).detach().requires_grad_() for tensor in inputs.values()]
        output = function(*leaves)
        return [x.detach().cpu().double() for x in (output, *torch.autograd.grad(output, leaves, place(upstream)))]

    plan = DeltaNetPlan.of(SEGMENTS, WIDTH, torch.device(device))
    found = with_gradients(lambda *leaves: mix_tokens(plan, *leaves, KEY_DIM, VALUE_DIM), lambda x: x.to(device))
    expected = with_gradients(unpacked, torch.Tensor.double)
    results = zip(("output", *inputs), found, expected, strict=True)
    return {name: ((actual - wanted).norm() / wanted.norm()).item() for name, actual, wanted in results}

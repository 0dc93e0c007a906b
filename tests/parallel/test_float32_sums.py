"""A sum of more than two bfloat16 values is made in float32, and rounded once."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.config.engines import ParallelSettings
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.lm_head import FusedLMHead
from hybrid_grpo.parallel.model.build import PackedGPT
from hybrid_grpo.parallel.packing import pack
from tests.support.ranks import run_ranks
from tests.support.samples import sample
from tests.support.tiny import write_tiny_model

aten = torch.ops.aten
TOKENS, EXPERTS, PER_TOKEN = 19, 12, 8


class RowByRow(TorchDispatchMode):
    """Adds indexed rows one at a time and rounds after each, as a GPU does. A CPU may sum them in float32."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name.strip("_") in ("index_add", "scatter_add"):
            total, _, indices, rows = args
            indices = indices.reshape(len(rows), -1)[:, 0]
        elif name.strip("_") in ("index_put", "index_put_impl") and args[3:4] == (True,):
            total, (indices,), rows = args[:3]
        else:
            return operator(*args, **(kwargs or {}))
        total = total if name.endswith("_") else total.clone()
        for index, row in zip(indices.tolist(), rows, strict=True):
            total[index] += row
        return total


class NoHostSync(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        reads_values = operator.overloadpacket in (aten._local_scalar_dense, aten.nonzero, aten.masked_select)
        assert not reads_values, operator
        return operator(*args, **(kwargs or {}))


def whole_numbers(*shape):
    """bfloat16 holds each exactly, and float32 their sums. bfloat16 doesn't hold the sums."""
    return torch.randint(-255, 256, shape).bfloat16()


def start_grid(world, tp=1, ep=1):
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": 1, "expert_model_parallel_size": ep}
    return ParallelState.start(world, ParallelSettings(**sizes, sequence_parallel=tp > 1), seed=0)


def wrong_sums_of_experts(world, folder, tp, ep):
    """Each expert multiplies its rows by the router's weight, here a signed power of two, which is exact."""
    model = PackedGPT(ModelSource.open(str(folder)), start_grid(world, tp, ep), torch.bfloat16, recompute=False)
    layer = model.decoder.layers[0].mlp
    layer.experts.forward = lambda rows, weights, ends: rows * weights.bfloat16()[:, None]
    torch.manual_seed(world.rank)
    hidden, upstream = whole_numbers(2, TOKENS, model.config.hidden_size)
    chosen = torch.rand(TOKENS, EXPERTS).argsort()[:, :PER_TOKEN]
    weights = 2.0 ** torch.randint(-5, 5, chosen.shape) * torch.randn(chosen.shape).sign()
    with RowByRow():
        output = layer.apply_experts(hidden.requires_grad_(), weights, chosen)
        (gradient,) = torch.autograd.grad(output, hidden, upstream)
    factor = weights.sum(1, keepdim=True)
    return [int((found != (x * factor).bfloat16()).sum()) for found, x in ((output, hidden), (gradient, upstream))]


@pytest.mark.parametrize(("tp", "ep"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_a_tokens_experts_and_their_gradients_are_summed_exactly(tmp_path, tp, ep):
    write_tiny_model(tmp_path, "qwen3_moe", num_experts=EXPERTS, num_experts_per_tok=PER_TOKEN, num_hidden_layers=1)
    assert run_ranks(max(tp, ep), wrong_sums_of_experts, tmp_path, tp, ep) == [[0, 0]] * max(tp, ep)


def wrong_gradients_of_predictors(world):
    head = FusedLMHead(start_grid(world), 16, 1.0, LossSettings())
    prompts = [[5, 6, 7]] * 16 + [[8]] + [[9, 10]] * 8
    examples, wrong = [sample(0, prompt, [1, 2, 3], 1.0) for prompt in prompts], []
    torch.manual_seed(0)
    for part, parts in ((0, 1), (0, 3), (1, 3), (2, 3)):
        row = pack(examples, 1, world.device, part, parts)
        hidden, upstream = whole_numbers(len(row.tokens), 1, 32).requires_grad_(), whole_numbers(len(row.targets), 32)
        with RowByRow(), NoHostSync():
            (found,) = torch.autograd.grad(head._select_predictors(hidden, row), hidden, upstream)
        expected = torch.zeros(len(hidden), 32).index_add_(0, row.predictors, upstream.float())
        wrong.append(int((found.squeeze(1) != expected.bfloat16()).sum()))
    return wrong


def test_a_prompts_last_token_gets_the_exact_sum_of_its_completions_gradients():
    assert run_ranks(1, wrong_gradients_of_predictors) == [[0] * 4]

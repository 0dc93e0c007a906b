"""A frozen linear with adapters, split over TP, equals the whole formula under autograd."""

from itertools import product
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import nn

from hybrid_grpo.models.config import describe
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.parallel.model.linear import FrozenLinear, Update, keep_stacked_factors
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_config

TP, TOKENS, INPUTS, RANK, SCALE = 3, 12, 9, 2, 1.5
BLOCKS = [(True, 6), (False, 3), (True, 9)]  # q and v have adapters


def build(kind, weight, bias, sequence_parallel=False, overlap=False):
    linear = kind.__new__(kind)  # Megatron's constructor would want its process groups
    nn.Module.__init__(linear)
    linear.weight, linear.bias, linear.config = weight, bias, SimpleNamespace(params_dtype=weight.dtype)
    groups = SimpleNamespace(tp=dist.group.WORLD)
    return FrozenLinear(
        linear, SimpleNamespace(groups=groups, sequence_parallel=sequence_parallel, tp_comm_overlap=overlap)
    )


def trainable(values):
    factor = nn.Parameter(values.clone())
    factor.main_grad = torch.ones_like(values)  # from an earlier micro-batch
    return factor


def check(rank, is_row, sequence_parallel, overlap, adapters, input_needs_gradient):
    """Compare one rank's output and gradients with its parts of the whole linear's."""
    torch.manual_seed(0)
    blocks = [(True, 18)] if is_row else BLOCKS
    sizes, adapted = [rows for _, rows in blocks], [i for i, (has, _) in enumerate(blocks) if has]
    x, weight, upstream = torch.randn(TOKENS, INPUTS), torch.randn(18, INPUTS), torch.randn(TOKENS, 18)
    bias, kept = torch.randn(18), torch.rand(TOKENS, INPUTS) < (0.5 if adapters == "dropout" else 1)
    a = [torch.randn(RANK, INPUTS, requires_grad=True) for _ in adapted]
    b = [torch.randn(sizes[i], RANK, requires_grad=True) for i in adapted]
    parts = list((x.requires_grad_() @ weight.T + (0 if is_row else bias)).split(sizes, 1))
    for i, one_a, one_b in zip(adapted, a, b, strict=True) if adapters else ():
        parts[i] = parts[i] + SCALE * (x * kept) @ one_a.T @ one_b.T
    whole = torch.cat(parts, 1)
    whole.backward(upstream)

    def own(tensor, dim):
        return tensor.detach().chunk(TP, dim)[rank].contiguous()

    def own_tokens(tensor):
        return own(tensor, 0) if sequence_parallel else tensor.detach()

    def own_outputs(tensor, dim=1):
        return torch.cat([own(part, dim) for part in tensor.split(sizes, dim)], dim)

    if is_row:
        of_input, of_output = lambda tensor: own(tensor, 1), own_tokens
        frozen = build(RowParallelLinear, own(weight, 1), None, sequence_parallel, overlap)
        split, replicated = [(each, trainable(own(each, 1)), 1) for each in a], [(b[0], trainable(b[0].detach()))]
        factors, local_blocks = ([split[0][1]], [replicated[0][1]]), blocks
    else:
        of_input, of_output = own_tokens, own_outputs
        frozen = build(ColumnParallelLinear, own_outputs(weight, 0), own_outputs(bias, 0), sequence_parallel, overlap)
        split = [(each, trainable(own(each, 0)), 0) for each in b]
        replicated = [(each, trainable(each.detach())) for each in a]
        factors = [each[1] for each in replicated], [each[1] for each in split]
        local_blocks = [(has, rows // TP) for has, rows in blocks]
    if adapters:
        draw_mask = (lambda rows: of_input(kept)) if adapters == "dropout" else None
        frozen.make_update = lambda: Update(*factors, local_blocks, SCALE, draw_mask)
    inputs = of_input(x)[:, None].requires_grad_(input_needs_gradient)
    output, _ = frozen(inputs)
    output.backward(of_output(upstream)[:, None])
    pairs = [(output[:, 0], of_output(whole))]
    if input_needs_gradient:
        pairs.append((inputs.grad[:, 0], of_input(x.grad)))
    if adapters:
        pairs += [(factor.main_grad - 1, own(full.grad, dim)) for full, factor, dim in split]
        for full, factor in replicated:
            dist.all_reduce(factor.main_grad)
            pairs.append((factor.main_grad - TP, full.grad))
    return max(float((found.detach() - expected).abs().max()) for found, expected in pairs)


def errors(world):
    layouts = [(False, False), (True, False), (True, True)]
    passes = [(None, True), *product(("plain", "dropout"), (True, False))]
    cases = [(is_row, *layout, *each) for is_row in (False, True) for layout in layouts for each in passes]
    return {case: check(world.rank, *case) for case in cases}


def test_outputs_and_gradients_with_sequence_parallelism_overlap_and_dropout():
    for found in run_ranks(TP, errors):
        assert len(found) == 30 and {case: error for case, error in found.items() if not error < 1e-4} == {}


def test_stacked_factors_are_kept_only_inside_the_block():
    update = Update([torch.ones(1, 2), torch.ones(1, 2)], [torch.ones(3, 1)] * 2, [(True, 3)] * 2, 1.0)
    with keep_stacked_factors():
        assert update.stack().a is update.stack().a
    update.a[1].zero_()
    with keep_stacked_factors():
        assert update.stack().a.tolist() == [[1, 1], [0, 0]]
    assert update.stack().a is not update.stack().a


def test_the_planner_counts_the_stacks_that_a_layer_keeps():
    spec = describe(tiny_config())  # at TP 2, q, k and v have 64, 32 and 32 outputs, and gate and up 48 each
    total = 0
    for blocks in ([(True, 64), (False, 32), (True, 32)], [(False, 48), (True, 48)]):
        b = [torch.ones(rows, 4) for adapted, rows in blocks if adapted]
        update = Update([torch.ones(4, spec.hidden) for _ in b], b, blocks, 1.0)
        total += sum(stack.numel() for stack in update.stack()[:2] if stack is not update.a[0])
    lora = Lora.on(spec, 4, 8, ("q_proj", "v_proj", "up_proj", "down_proj"))
    assert lora.stacked_values(spec.layers[0], spec.hidden, tp=2) == total

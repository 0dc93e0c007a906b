import itertools

import pytest
import torch
import torch.distributed as dist

from hybrid_grpo_kernels.fused_loss import Head, VocabShard, coupled_linear_loss, token_stats
from tests.kernels.reference import assert_close, dense_sweep, fused_sweep, inputs, off_policy_loss
from tests.support.ranks import run_ranks

ROWS = 20  # on each of two ranks
VOCABULARIES = {"no padding": 40, "some padding": 27, "a shard of padding alone": 20}
CASES = list(itertools.product(["torch", "triton"], VOCABULARIES))


def problem(name):
    vocabulary = VOCABULARIES[name]
    hidden, weight, _ = inputs(vocabulary=vocabulary)
    # The first token's logits all lie far below 0, where a padding row counted as logit 0 would take over.
    hidden[:, 0], weight[:, 0] = 0, -30
    hidden[0, 0] = 1
    targets = torch.tensor([ROWS - 1, ROWS, 0, ROWS + 1, ROWS, ROWS - 1, 2 * ROWS]).clamp(max=vocabulary - 1)
    return hidden, weight, targets, off_policy_loss(hidden, weight, targets, 0.7)


def sweep_every_case(world):
    outcomes = {}
    for backend, name in CASES:
        hidden, weight, targets, loss = problem(name)
        real = weight[world.rank * ROWS :][:ROWS]
        padded = torch.cat([real, torch.full((ROWS - len(real), 16), torch.nan)])
        head = Head(padded, VocabShard(world.rank * ROWS, len(real), dist.group.WORLD), 0.7, backend, 3)
        frozen = coupled_linear_loss(hidden, head, targets, loss, None)
        outcomes[backend, name] = fused_sweep(hidden, head, targets, loss), token_stats(hidden, head, targets), frozen
    return outcomes


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(2, sweep_every_case)


@pytest.mark.parametrize(("backend", "name"), CASES)
def test_two_shards_equal_the_dense_head(ranks, backend, name):
    (first, first_stats, first_frozen), (second, second_stats, second_frozen) = (rank[backend, name] for rank in ranks)
    weight_grad = torch.cat([first["weight_grad"], second["weight_grad"]])
    whole = first | {
        "hidden_grad": first["hidden_grad"] + second["hidden_grad"],
        "weight_grad": weight_grad[: VOCABULARIES[name]],
    }
    assert_close(whole, dense_sweep(*problem(name), 0.7), 1e-4)
    assert_close(first_frozen.hidden_grad + second_frozen.hidden_grad, whole["hidden_grad"], 1e-4)
    assert not weight_grad[VOCABULARIES[name] :].any()

    assert torch.equal(first["losses"], second["losses"])
    for output in ("logprobs", "entropy"):
        copies = second[output], getattr(first_stats, output), getattr(second_stats, output)
        assert all(torch.equal(first[output], copy) for copy in copies)

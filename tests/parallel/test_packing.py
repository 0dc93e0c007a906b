from math import sumprod

import pytest
import torch

from hybrid_grpo.parallel.packing import pack
from tests.support.samples import sample

CPU = torch.device("cpu")


def test_a_group_shares_its_prompt_and_each_token_keeps_its_own_position():
    samples = [
        sample(0, [1, 2], [3, 4, 5]),
        sample(0, [1, 2], [6]),
        sample(0, [1, 2], [7, 8]),
        sample(1, [9], [10, 11]),
    ]
    row = pack(samples, 4, CPU)
    assert row.tokens.tolist() == [1, 2, 3, 4, 7, 9, 10, 0]
    assert row.positions.tolist() == [0, 1, 2, 3, 2, 0, 1, 0]
    assert row.attention_plan.causal.query_lengths == [2, 2, 1, 1, 1, 1]
    (prompts,) = row.attention_plan.prefix
    assert (prompts.queries.tolist(), prompts.keys.tolist()) == ([2, 3, 4, 6], [0, 1, 5])
    assert row.targets.tolist() == [3, 4, 5, 6, 7, 8, 10, 11]
    assert row.predictors.tolist() == [1, 2, 3, 1, 1, 4, 5, 6]


def test_no_samples_give_a_row_of_padding_with_no_targets():
    row = pack([], 2, CPU)
    assert (row.length, len(row.tokens), len(row.targets)) == (2, 2, 0)


def test_a_masked_token_is_context_and_no_target_and_a_masked_tail_is_left_out():
    row = pack([sample(0, [1, 2], [3, 4, 5, 6, 7, 8], mask=[0, 1, 0, 1, 0, 0])], 1, CPU)
    assert row.tokens.tolist() == [1, 2, 3, 4, 5]
    assert (row.targets.tolist(), row.predictors.tolist()) == ([4, 6], [2, 4])


@pytest.mark.parametrize(("ranks", "multiple"), [(1, 1), (2, 2), (3, 1), (8, 4)])
def test_the_parts_of_a_row_hold_each_token_and_each_target_once_with_what_belongs_to_it(ranks, multiple):
    samples = [
        sample(0, range(1, 8), range(10, 23)),
        sample(0, range(1, 8), [30]),
        sample(0, range(1, 8), range(40, 45), mask=[1, 0, 0, 1, 0]),
        sample(1, [50], range(60, 80)),
    ]
    whole, parts = pack(samples, 1, CPU), [pack(samples, multiple, CPU, rank, ranks) for rank in range(ranks)]
    assert {len(part.tokens) * ranks for part in parts} == {whole.length + -whole.length % (ranks * multiple)}

    def held(*rows):
        pairs = (pair for row in rows for pair in zip(row.tokens.tolist(), row.positions.tolist(), strict=True))
        return sorted(pair for pair in pairs if pair[0])

    def predicted(*rows):
        columns = (torch.stack([row.target_indices, row.tokens[row.predictors], row.targets], 1) for row in rows)
        return sorted(torch.cat(list(columns)).tolist())

    assert held(*parts) == held(whole) and predicted(*parts) == predicted(whole)
    for part in parts:
        found = part.pack_values(lambda each: torch.tensor([each.prompt_ids + each.ids] * 2).T, torch.zeros(2).long())
        assert torch.equal(found, part.tokens[:, None].expand(-1, 2))


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_get_equal_shares_of_the_attention_and_of_the_loss(ranks):
    samples = [sample(0, [1] * 3001, [2] * length) for length in (9001, 333, 2500)] + [sample(1, [3] * 50, [4] * 700)]

    def scores(row):
        diagonal = sum(length * (length + 1) // 2 for length in row.attention_plan.causal.query_lengths)
        below = (launch.blocks for launch in row.attention_plan.prefix)
        return diagonal + sum(sumprod(blocks.query_lengths, blocks.key_lengths) for blocks in below)

    whole, parts = pack(samples, 1, CPU), [pack(samples, 1, CPU, rank, ranks) for rank in range(ranks)]
    assert [scores(part) for part in parts] == pytest.approx([scores(whole) / ranks] * ranks, rel=0.005)
    assert [len(part.targets) for part in parts] == pytest.approx([len(whole.targets) / ranks] * ranks, rel=0.005)

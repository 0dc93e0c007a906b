import torch

from hybrid_grpo.parallel.packing import Segment, pack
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
    assert row.segments == (Segment(2), Segment(2, 0), Segment(1, 0), Segment(1), Segment(1, 3), Segment(1))
    assert row.targets.tolist() == [3, 4, 5, 6, 7, 8, 10, 11]
    assert row.predictors.tolist() == [1, 2, 3, 1, 1, 4, 5, 6]


def test_no_samples_give_a_row_of_padding_with_no_targets():
    row = pack([], 2, CPU)
    assert (row.segments, len(row.tokens), len(row.targets)) == ((Segment(2),), 2, 0)


def test_a_masked_token_is_context_and_no_target_and_a_masked_tail_is_left_out():
    row = pack([sample(0, [1, 2], [3, 4, 5, 6, 7, 8], mask=[0, 1, 0, 1, 0, 0])], 1, CPU)
    assert row.tokens.tolist() == [1, 2, 3, 4, 5]
    assert (row.targets.tolist(), row.predictors.tolist()) == ([4, 6], [2, 4])

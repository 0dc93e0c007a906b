import random
from itertools import combinations, pairwise

import pytest
import torch

from hybrid_grpo.parallel.balance import partition_by_tokens
from hybrid_grpo.parallel.packing import pack
from tests.support.samples import sample


def groups(prompt_length, *lengths):
    """In a row, a completion takes one token less than its length."""
    return [sample(g, [g] * prompt_length, [1] * length) for g, group in enumerate(lengths) for length in group]


def tokens(examples, indices):
    return len(pack([examples[i] for i in indices], 1, torch.device("cpu")).tokens) if indices else 0


def test_a_group_that_fits_a_row_is_never_split_and_small_groups_fill_the_gaps():
    examples = groups(10, [6, 6], [11, 11], [11, 11], [6, 6])  # 20, 30, 30 and 20 tokens
    assert partition_by_tokens(examples, 0, 1, 50) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert partition_by_tokens(examples, 0, 1, 49) == [[2, 3], [4, 5], [0, 1, 6, 7]]
    assert partition_by_tokens(examples, 0, 1, None) == [list(range(8))]


def test_a_long_group_is_split_and_one_completion_always_fits():
    assert partition_by_tokens(groups(10, [6, 6, 6, 100]), 0, 1, 20) == [[3], [0, 1], [2]]


def test_replicas_get_equal_tokens_and_not_equal_counts():
    examples = groups(2, [50, 50], [10] * 5, [11] * 5)
    assert [partition_by_tokens(examples, replica, 2, None) for replica in (0, 1)] == [[[0, 1]], [list(range(2, 12))]]


def test_a_masked_completion_is_in_no_row():
    examples = [sample(0, [1], [2, 3], filtered=True), sample(0, [1], [2]), sample(0, [1], [2], mask=[0])]
    assert [partition_by_tokens(examples, replica, 2, None) for replica in (0, 1)] == [[[1]], []]
    assert partition_by_tokens(examples[:1], 0, 1, 5) == partition_by_tokens([], 0, 1, 5) == []


@pytest.mark.parametrize("seed", range(20))
def test_every_example_is_in_one_row_within_the_limit_and_no_consecutive_shares_are_better(seed):
    draw = random.Random(seed).randint
    examples = groups(draw(1, 20), *([draw(1, 30) for _ in range(3)] for _ in range(draw(1, 3))))
    replicas, limit, everything = draw(1, 3), draw(1, 90), range(len(examples))
    shares = [partition_by_tokens(examples, replica, replicas, limit) for replica in range(replicas)]
    assert sorted(i for share in shares for row in share for i in row) == list(everything)
    assert all(tokens(examples, row) <= limit or len(row) == 1 for share in shares for row in share)
    best = min(
        max(tokens(examples, range(*ends)) for ends in pairwise([0, *cuts, len(examples)]))
        for cuts in combinations(everything, replicas - 1)
    )
    assert max(tokens(examples, sorted(i for row in share for i in row)) for share in shares) <= best


def skewed(seed, prompts, completions):
    """64 groups of 8. Lengths are log-normal about these medians, and a group's completions are alike."""
    rng = random.Random(seed)

    def near(median, spread):
        return 1 + int(median * rng.lognormvariate(0, spread))

    lengths = [(near(prompts, 0.8), near(completions, 0.8)) for _ in range(64)]
    return [
        sample(g, [g] * prompt, [1] * near(usual, 0.3)) for g, (prompt, usual) in enumerate(lengths) for _ in range(8)
    ]


@pytest.mark.parametrize("replicas", [2, 3, 8])
@pytest.mark.parametrize(("prompts", "completions"), [(256, 16), (32, 128), (500, 2)])
def test_a_skewed_batch_is_spread_evenly_and_few_prompts_are_computed_twice(replicas, prompts, completions):
    examples = skewed(replicas, prompts, completions)
    least = tokens(examples, range(len(examples)))
    loads = [
        sum(tokens(examples, row) for row in partition_by_tokens(examples, r, replicas, 4096)) for r in range(replicas)
    ]
    assert least <= sum(loads) <= 1.05 * least and max(loads) <= 1.1 * sum(loads) / replicas


def test_a_pipeline_gets_enough_rows_and_they_are_even():
    examples = skewed(0, 100, 40)
    sizes = [tokens(examples, row) for row in partition_by_tokens(examples, 0, 1, 10**6, stages=4)]
    largest_group = max(tokens(examples, range(first, first + 8)) for first in range(0, len(examples), 8))
    assert len(sizes) == 16 and max(sizes) <= max(largest_group, 1.1 * min(sizes))
    assert [len(partition_by_tokens(groups(3, *[[4, 4]] * count), 0, 1, 99, stages=2)) for count in (1, 2, 9)] == [
        1,
        2,
        2,
    ]


def test_a_long_group_is_split_evenly():
    assert partition_by_tokens(groups(10, [11] * 6), 0, 1, 60) == [[0, 1, 2], [3, 4, 5]]


def test_replicas_in_step_get_equally_many_rows():
    examples = groups(2, [59], [19], [19], [19])  # 60, 20, 20 and 20 tokens
    assert [partition_by_tokens(examples, replica, 2, 20) for replica in (0, 1)] == [[[0]], [[1], [2], [3]]]
    assert partition_by_tokens(examples, 0, 2, 20, equal_counts=True) == [[0], [], []]
    assert (
        partition_by_tokens(examples[:1], 1, 2, 20, equal_counts=True) == [[]]
        and partition_by_tokens([], 1, 2, 20, equal_counts=True) == []
    )

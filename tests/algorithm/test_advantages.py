import numpy as np
import pytest

from hybrid_grpo.algorithm.advantages import group_advantages


def test_rewards_are_centred_and_divided_by_their_unbiased_deviation():
    assert group_advantages([1.0, 0.0, 0.0, 0.0]) == pytest.approx([0.75 / 0.5001, *[-0.25 / 0.5001] * 3], abs=1e-12)


@pytest.mark.parametrize("reward", [0.35, float(np.float32(0.35)), 0.1, 1e30])
@pytest.mark.parametrize("size", [3, 7, 8])
def test_equal_rewards_give_exactly_zero(reward, size):
    assert group_advantages([reward] * size) == [0.0] * size


def test_an_unscored_completion_gets_zero_and_does_not_move_the_others():
    first, second = group_advantages([2.0, 5.0])
    assert group_advantages([2.0, None, 5.0]) == [first, 0.0, second]
    assert group_advantages([None, 1.0]) == group_advantages([None, None]) == [0.0, 0.0]

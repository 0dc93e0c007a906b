import numpy as np
import pytest

from hybrid_grpo.algorithm.advantages import ESTIMATORS, advantages
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.records import Score

VARIANTS = [(name, scaling) for name in ESTIMATORS for scaling in ("group", "batch", "none")] + [("grpo", "gdpo")]


def of(groups, estimator, scaling):
    scores = [[Score({"r": reward}, reward) for reward in group] for group in groups]
    return advantages(scores, [1.0], LossSettings(advantage_estimator=estimator, scale_rewards=scaling))


@pytest.mark.parametrize("variant", VARIANTS, ids="-".join)
def test_equal_rewards_give_exactly_zero(variant):
    for reward in (0.35, float(np.float32(0.35)), 0.1, 1e30):
        for size in (3, 7, 8):
            assert of([[reward] * size, [0.1, 0.3, 0.7]], *variant)[:size] == [0.0] * size


@pytest.mark.parametrize("variant", VARIANTS, ids="-".join)
def test_an_unscored_completion_gets_zero_and_does_not_move_the_others(variant):
    first, second = of([[2.0, 5.0]], *variant)
    assert first < 0 < second
    assert of([[2.0, None, 5.0], [None, None]], *variant) == [first, 0.0, second, 0.0, 0.0]
    assert of([[None, 1.0]], *variant) == [0.0, 0.0]

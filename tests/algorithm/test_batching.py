import pytest

from hybrid_grpo.algorithm.batching import prompts_per_step, share, total_steps
from hybrid_grpo.config.algorithm import BatchSettings


@pytest.mark.parametrize(
    ("flags", "processes", "prompts"),
    [
        ({}, 1, 1),
        ({"per_device_train_batch_size": 2, "gradient_accumulation_steps": 16}, 4, 16),
        ({"per_device_train_batch_size": 2, "gradient_accumulation_steps": 16, "num_generations": 7}, 4, 19),
        ({"global_batch_size": 17, "gradient_accumulation_steps": 16}, 4, 3),
    ],
)
def test_the_batch_is_rounded_up_to_whole_groups(flags, processes, prompts):
    assert prompts_per_step(BatchSettings(**flags), processes) == prompts


def test_epochs_lose_no_row_and_never_give_zero_steps():
    assert total_steps(BatchSettings(global_batch_size=32, num_train_epochs=1), 1, 9) == 3
    assert total_steps(BatchSettings(global_batch_size=32, num_train_epochs=0.01), 1, 1) == 1
    assert total_steps(BatchSettings(max_steps=5), 1, 1000) == 5
    assert total_steps(BatchSettings(max_steps=-1), 1, 1000) == 3000


@pytest.mark.parametrize("length", [0, 1, 7, 12])
@pytest.mark.parametrize("count", [1, 3, 8])
def test_shares_cover_everything_once_and_evenly(length, count):
    shares = [share(range(length), index, count) for index in range(count)]
    assert [item for part in shares for item in part] == list(range(length))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1

import pytest

from hybrid_grpo.algorithm.schedule import batches_per_generation, prompts_per_step, total_steps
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


@pytest.mark.parametrize(
    ("flags", "batches"),
    [
        ({}, 1),
        ({"steps_per_generation": 8}, 2),
        ({"steps_per_generation": 9}, 3),
        ({"steps_per_generation": 1}, 1),
        ({"generation_batch_size": 32}, 2),
        ({"generation_batch_size": 33, "steps_per_generation": 4}, 3),
        ({"generation_batch_size": 3}, 1),
    ],
)
def test_a_generation_is_rounded_up_to_whole_batches(flags, batches):
    assert batches_per_generation(BatchSettings(gradient_accumulation_steps=4, **flags), 3) == batches  # 16 a step


def test_every_row_of_an_epoch_gets_all_its_iterations():
    settings = BatchSettings(global_batch_size=16, steps_per_generation=2, num_iterations=3, num_train_epochs=1)
    assert total_steps(settings, 1, 9) == 3 * 2 * 3


def test_epochs_lose_no_row_and_never_give_zero_steps():
    assert total_steps(BatchSettings(global_batch_size=32, num_train_epochs=1), 1, 9) == 3
    assert total_steps(BatchSettings(global_batch_size=32, num_train_epochs=0.01), 1, 1) == 1
    assert total_steps(BatchSettings(max_steps=5), 1, 1000) == 5
    assert total_steps(BatchSettings(max_steps=-1), 1, 1000) == 3000

import pytest

from hybrid_grpo.data.order import PromptOrder
from hybrid_grpo.runtime.records import Prompt


def order(size, per_step, seed=0):
    return PromptOrder([Prompt("set", row, (), {}, "", ()) for row in range(size)], per_step, seed)


def rows(order, steps):
    return [prompt.row for step in steps for _, prompt in order.for_step(step)]


def test_each_epoch_holds_every_row_once_in_a_new_order():
    stream = rows(order(10, 4), range(1, 6))
    assert sorted(stream[:10]) == sorted(stream[10:]) == list(range(10))
    assert stream[:10] != stream[10:]


def test_a_step_does_not_depend_on_the_steps_asked_for_before():
    whole = rows(order(10, 4), range(1, 10))
    assert rows(order(10, 4), [9, 3]) == whole[32:36] + whole[8:12]


def test_the_seed_changes_the_order():
    assert rows(order(10, 10, seed=1), [1]) != rows(order(10, 10, seed=2), [1])


def test_fewer_prompts_than_a_step_needs_repeat_under_new_group_ids():
    step = order(2, 6).for_step(2)
    assert [group for group, _ in step] == [6, 7, 8, 9, 10, 11]
    assert sorted(prompt.row for _, prompt in step) == [0, 0, 0, 1, 1, 1]


def test_steps_count_from_one():
    with pytest.raises(ValueError, match="from 1"):
        order(2, 1).for_step(0)

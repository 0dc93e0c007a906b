from hybrid_grpo.data.dataset import ShuffledOrder


def test_each_epoch_holds_every_row_once_in_a_new_order():
    stream = ShuffledOrder(range(10), 0, "a").take(0, 20)
    assert sorted(stream[:10]) == sorted(stream[10:]) == list(range(10))
    assert stream[:10] != stream[10:]


def test_rows_do_not_depend_on_those_asked_for_before():
    order = ShuffledOrder(range(10), 0, "a")
    assert order.take(32, 4) + order.take(8, 4) == [order.take(0, 36)[i] for i in (32, 33, 34, 35, 8, 9, 10, 11)]


def test_the_seed_and_the_name_change_the_order():
    assert len({tuple(ShuffledOrder(range(10), seed, name).take(0, 10)) for seed in (1, 2) for name in "ab"}) == 4


def test_fewer_rows_than_are_asked_for_repeat_evenly():
    assert sorted(ShuffledOrder(range(2), 0, "a").take(6, 6)) == [0, 0, 0, 1, 1, 1]

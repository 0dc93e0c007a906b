"""Three real ranks distribute, fetch and log a batch. Rank 0 has scored one group, rank 1 three and rank 2 none."""

import json
import pickle
import threading
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import pytest

from hybrid_grpo.algorithm.advantages import skipped_entropy
from hybrid_grpo.arrays import Array, Remote
from hybrid_grpo.distributed.holders import (
    collect_on_main,
    distribute_groups,
    fetch_tokens,
    for_holder,
    outline,
    store_logprobs,
    total,
)
from hybrid_grpo.errors import UserError
from hybrid_grpo.parallel.balance import partition_by_tokens
from hybrid_grpo.records import Completion, Group, Prompt, Score, ScoredGroup, Trajectory, samples_of
from hybrid_grpo.reporting import completions
from hybrid_grpo.reporting.completions import encode_line, tracker_rows, write_completions
from hybrid_grpo.reporting.metrics import group_metrics, rewards_by_data_source
from hybrid_grpo.reporting.run_folder import RunFolder
from tests.support.ranks import run_ranks

SCORED_BY = [[2], [0, 1, 4], []]
WANTED_BY = [[7, 2], [], [2, 0, 1, 5]]


def scored(group, repeats=1):
    """An episode with a masked middle and a masked end, and a completion whose routes differ at the prompt's end."""
    prompt_ids = (group + 1,) * 20 * repeats
    prompt = Prompt("d", group, ({"content": "?"},), {"tests": "assert" * repeats}, "prompt" * repeats, prompt_ids)
    ids, logprobs, mask = (5, 6, 7, 8) * repeats, (-0.1, -9.0, -0.3, 0.0) * repeats, (True, False) * 2 * repeats
    routes = np.zeros((2, len(prompt_ids + ids) - 1, 2), np.uint8)
    routes[1, len(prompt_ids) - 3] = 1
    infos = {"num_turns": 2, "num_tool_calls": 3, "num_tool_failures": 1, "log": "x" * repeats}
    trajectory = Trajectory(({"content": "said" * repeats},), ((0, 1), (2, 3)), infos)
    episode = Completion(ids, logprobs, "stop", "é\u2028" * repeats, 0, mask, trajectory, routes[0].tobytes())
    plain = Completion(ids, logprobs, "length", "plain" * repeats, 0, routes=routes[1].tobytes())
    extras = {"data_source": "web", "row_columns": prompt.columns}
    scores = tuple(Score({"r": reward}, reward, extras) for reward in (0.0, group + 1.0))
    return ScoredGroup(Group(group, prompt, (episode, plain)), scores)


def as_batch(groups):
    return [replace(sample, steps=(1,)) for sample in samples_of(groups)]


GROUPS = [scored(group) for group in sorted(chain(*SCORED_BY))]
BATCH = as_batch(GROUPS)


def decisions(groups):
    """What must be the same on every rank."""
    samples = as_batch(groups)
    return (
        group_metrics(groups) | rewards_by_data_source(groups),
        [partition_by_tokens(samples, replica, 3, 24) for replica in range(3)],
        skipped_entropy(samples, [replace(sample, filtered=True) for sample in samples]),
    )


def log_in_background(world, path, batch):
    folder = RunFolder(path)
    folder.write_in_background(partial(write_completions, world.for_another_thread(), folder, 1, batch))
    world.barrier()  # the main thread's collectives go on meanwhile
    try:
        folder.flush()
    except (UserError, TypeError) as error:
        return str(error)
    return (path / "completions.jsonl").is_file() and (path / "completions.jsonl").read_bytes()


def take_part(world, path):
    groups = distribute_groups(world, [scored(group) for group in SCORED_BY[world.rank]])
    batch = as_batch(groups)
    computed = {index: Array("f", [-index, -0.1]) for index in ([0, 3], [], [7])[world.rank]}
    completions.MAX_TRACKER_TOKENS = 5 * 4
    return {
        "batch": batch,
        "decisions": decisions(groups),
        "fetched": fetch_tokens(world, batch, WANTED_BY[world.rank]),
        "logprobs": store_logprobs(world, batch, computed),
        "collected": collect_on_main(world, batch),
        "rows": tracker_rows(world, batch),
        "log": log_in_background(world, path, batch),
        "failed log": log_in_background(world, path / "deleted", batch),
        "unencodable log": log_in_background(world, path / "other", [replace(batch[2], advantage=1j), *batch[3:]]),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ((path := tmp_path_factory.mktemp("run")) / "other").mkdir()
    return run_ranks(3, take_part, path)


def indices_with_tokens(samples):
    return {index for index, sample in enumerate(samples) if not isinstance(sample.ids, Remote)}


def test_each_group_is_whole_on_one_rank_and_all_ranks_decide_as_with_the_whole_batch(ranks):
    assert [indices_with_tokens(rank["batch"]) for rank in ranks] == [{0, 1}, {2, 3, 6, 7}, {4, 5}]
    assert [rank["decisions"] for rank in ranks] == [decisions(GROUPS)] * 3
    assert decisions(GROUPS)[2] == pytest.approx(4 * (0.4 + 9.4))


def test_a_rank_receives_the_tokens_that_it_asks_for_and_no_text(ranks):
    for rank, wanted in zip(ranks, WANTED_BY, strict=True):
        held = indices_with_tokens(rank["batch"])
        assert indices_with_tokens(rank["fetched"]) == held | set(wanted)
        for index in set(wanted) - held:
            found, whole = rank["fetched"][index], BATCH[index]
            assert found.completion == replace(whole.completion, text="", trajectory=None)
            assert (found.prompt.ids, found.prompt.text, found.score.extras) == (whole.prompt.ids, "", {})


def test_logprobs_go_to_the_holder_and_the_others_learn_their_sum(ranks):
    stored = [{index for index, values in enumerate(rank["logprobs"]) if isinstance(values, Array)} for rank in ranks]
    assert stored == [{0}, {3, 7}, set()]
    (totals,) = {tuple(map(total, rank["logprobs"])) for rank in ranks}
    assert totals == pytest.approx([-0.1, 0, 0, -3.1, 0, 0, 0, -7.1])


def test_a_checkpoint_and_the_trackers_get_their_samples_on_the_main_rank_alone(ranks):
    without_rows = [replace(each, prompt=replace(each.prompt, messages=(), columns={})) for each in BATCH]
    assert ranks[0]["collected"] == without_rows
    assert [row["completion"] for row in ranks[0]["rows"]] == [each.completion.text for each in BATCH[:5]]
    assert all(rank["collected"] == rank["batch"] and not rank["rows"] for rank in ranks[1:])


def test_the_log_has_every_line_in_order_by_the_time_that_any_rank_has_finished(ranks):
    (log,) = {rank["log"] for rank in ranks}
    assert log == b"".join(encode_line(1, sample) for sample in BATCH)
    first = json.loads(log.decode("ascii").splitlines()[0])
    assert (first["completion_ids"], first["rollout_logprobs"]) == ([5, 6, 7, 8], [-0.1, -9, -0.3, 0])
    assert (first["completion"], first["row_columns"]) == ("é\u2028", {"tests": "assert"})
    assert b'"loss_mask": [1,0,1,0]' in log


def test_a_failed_write_is_raised_on_the_main_rank_and_leaves_no_rank_waiting(ranks):
    assert "completions.jsonl can't be written" in ranks[0]["failed log"]
    assert [rank["failed log"] for rank in ranks[1:]] == [False, False]
    assert "not JSON serializable" in ranks[0]["unencodable log"]


def test_a_flush_waits_for_the_background_write_and_the_caller_does_not(tmp_path):
    folder, may_write = RunFolder(tmp_path), threading.Event()
    folder.write_in_background(lambda: may_write.wait() and folder.append_completions([b"{}\n"]))
    assert not (tmp_path / "completions.jsonl").exists()
    threading.Timer(0.1, may_write.set).start()
    folder.flush()
    assert (tmp_path / "completions.jsonl").read_bytes() == b"{}\n"


def test_what_all_ranks_gather_does_not_grow_with_the_tokens_the_texts_or_the_row():
    short, long = (len(pickle.dumps(outline(for_holder(scored(0, repeats), 0)))) for repeats in (1, 1000))
    assert long < short + 32


def test_a_value_that_json_lacks_is_logged_as_null():
    sample = replace(BATCH[0], completion=replace(BATCH[0].completion, logprobs=(-np.inf, np.nan, 0, 0)))
    assert json.loads(encode_line(1, sample))["rollout_logprobs"] == [None, None, 0, 0]


def test_a_completion_stores_a_token_in_12_bytes_and_still_behaves_as_tuples_do():
    ids = tuple(range(100_000, 110_000))
    completion = pickle.loads(pickle.dumps(Completion(ids, (-0.1,) * len(ids), "stop", "", 0)))
    assert memoryview(completion.ids).nbytes + memoryview(completion.logprobs).nbytes == 12 * len(ids)
    assert completion.ids == ids and completion.ids != ids[1:] and hash(completion.ids) == hash(ids)
    assert (completion.ids[:2], (1,) + completion.ids, completion.ids + (1,)) == (ids[:2], (1, *ids), (*ids, 1))  # noqa: RUF005
    with pytest.raises(LookupError, match="Another rank holds"):
        list(Remote(3))

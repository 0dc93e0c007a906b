import json
from contextlib import nullcontext
from dataclasses import replace
from datetime import date
from types import SimpleNamespace

import pytest

from hybrid_grpo.algorithm.validate import resolve_algorithm
from hybrid_grpo.buffer import RolloutBuffer
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.errors import CollectiveError
from hybrid_grpo.records import Batch, Completion, Group, Prompt, Score, ScoredGroup, SFTExample
from hybrid_grpo.trainer import run_steps

PROMPTS = [Prompt("ab"[row % 2], row, (), {"day": date.min}, "", (row,)) for row in range(10)]
DEMONSTRATIONS = [SFTExample((row,), (1,), (True,)) for row in range(5)]


class Run:
    """Batches of two groups of two, fed with scripted rewards. The groups that `varies` refuses are flat."""

    def __init__(self, varies=lambda group: True, prompts=PROMPTS, **flags):
        flags = {
            "model": "m",
            "dataset": ["a"],
            "reward_funcs": ["r"],
            "num_generations": 2,
            "global_batch_size": 4,
        } | flags
        asked = Settings.from_flat(flags)
        settings = resolve_algorithm(asked, 1)
        sft_examples = DEMONSTRATIONS if settings.batch.chord_sft_dataset else ()
        self.settings, self.buffer = (
            settings.changed(max_steps=20, learning_rate=0.1),
            RolloutBuffer(settings, prompts, sft_examples),
        )
        self.varies, self.sampled, self.measured = varies, [], []

    def generate(self, prompts):
        return prompts

    def generate_async(self, prompts):
        groups = self.score(prompts)
        return lambda: groups

    def score(self, prompts):
        completions = (Completion((1, 2), (-0.1, -0.2), "stop", "é", 0), Completion((3,), (-0.3,), "length", "", 0))
        rewards = [(0.0, float(self.varies(group))) for group, _ in prompts]
        self.sampled += prompts
        return [
            ScoredGroup(Group(*prompt, completions), tuple(Score({"r": r, "n": None}, r, {"note": [r]}) for r in pair))
            for prompt, pair in zip(prompts, rewards, strict=True)
        ]

    def with_old_logprobs(self, samples):
        self.measured.append([sample.group for sample in samples])
        return [replace(sample, old_logprobs=(-1 / 3,) * sum(sample.loss_mask)) for sample in samples]

    def with_ref_logprobs(self, samples):
        return [replace(sample, ref_logprobs=(-4 / 3,) * sum(sample.loss_mask)) for sample in samples]

    def train_step(self, samples, learning_rate, sft_examples):
        self.sft_examples = sft_examples
        return SimpleNamespace(samples=self.with_ref_logprobs(samples), metrics={})

    def log(self, step, samples, metrics):
        self.seen.append((Batch(samples, metrics), self.sft_examples))

    def nothing(self, *args):
        return {}

    sync_weights = take_metrics = save_if_due = record_eval_reward = run_if_due = nothing
    timed = nullcontext

    def train(self, steps):
        """Run the real loop, with this object as its rollouts, policy, logger, checkpointer and evaluator."""
        self.seen = []
        run_steps(steps, self.settings, self.buffer, *[self] * 5)
        return self.seen


def groups_of(batch):
    return [sample.group for sample in batch.samples[::2]]


def without_columns(seen):
    return [
        ([replace(each, prompt=replace(each.prompt, columns={})) for each in batch.samples], batch.metrics, rows)
        for batch, rows in seen
    ]


def test_a_generation_is_cut_into_batches_that_take_turns_in_each_iteration():
    run = Run(steps_per_generation=2, num_iterations=2)
    batches = [batch for batch, _ in run.train(range(1, 6))]
    assert [groups_of(batch) for batch in batches] == [[0, 1], [2, 3], [0, 1], [2, 3], [4, 5]]
    assert [batch.steps for batch in batches] == [(1, 3), (2, 4), (1, 3), (2, 4), (5, 7)]
    assert [batch.metrics["epoch"] for batch in batches] == [0.4] * 4 + [0.8]
    assert run.measured == [[2, 2, 3, 3], [6, 6, 7, 7]]  # each generation's first batch is on-policy


@pytest.mark.parametrize(
    ("flags", "passes"),
    [
        ({}, 0),
        ({"num_iterations": 2}, 0),
        ({"num_iterations": 2, "lora_dropout": 0.1}, 1),
        ({"kl_in_reward": True, "steps_per_generation": 2}, 1),
    ],
)
def test_the_old_policy_costs_a_pass_only_where_training_cannot_measure_it(flags, passes):
    run = Run(**flags)
    run.train([1, 2])
    assert len(run.measured) == passes


def test_a_filtered_completion_still_pays_its_kl_in_the_reward():
    ((batch, _),) = Run(advantage_estimator="rloo", beta=0.5, overlong_filter=True).train([1])
    kept, filtered = batch.samples[:2]
    assert (kept.advantage, filtered.advantage) == pytest.approx((-1.5, 1.5))  # rewards 0 - 0.5 x 2 and 1 - 0.5 x 1
    assert (filtered.loss_mask, filtered.old_logprobs, len(kept.old_logprobs)) == ((False,), (), 2)
    assert (batch.metrics["kl"], batch.metrics["reward"]) == pytest.approx((1.5, -0.25))


def test_resampling_stops_once_it_has_enough_and_logs_the_reward_of_all_that_it_sampled():
    run = Run(lambda group: group in (1, 4, 5) or group > 5, dynamic_sample=True)
    (first, _), (second, _) = run.train([1, 2])
    assert (groups_of(first), groups_of(second)) == ([1, 4], [6, 7])
    assert (first.metrics["reward"], first.metrics["dynamic_sample/rounds"]) == (0.25, 3)
    assert [group for group, _ in run.sampled] == list(range(8))
    plain = Run()
    plain.train([1, 2])
    assert [run.sampled[i][1] for i in (0, 1, 6, 7)] == [prompt for _, prompt in plain.sampled]


def test_resampling_that_runs_out_of_tries_looks_at_its_last_round_and_keeps_what_it_found():
    run = Run(lambda group: group == 5, dynamic_sample=True, max_resample_times=2)
    ((batch, _),) = run.train([1])
    assert (groups_of(batch), len(run.sampled), batch.metrics["dynamic_sample/frac_flat_kept"]) == ([0, 5], 6, 0.5)


def test_each_of_several_datasets_has_metrics_of_its_own():
    ((batch, _),) = Run(lambda group: group == 0, PROMPTS[:2], dataset=["a", "b"]).train([1])
    rewards = {sample.prompt.dataset: sample.score.total / 2 for sample in batch.samples[1::2]}
    assert {name: batch.metrics[f"datasets/{name}/reward"] for name in "ab"} == rewards
    assert set(rewards.values()) == {0, 0.5}


def test_demonstrations_come_epoch_by_epoch_and_not_while_mu_is_zero():
    seen = Run(chord_sft_dataset=["s"], chord_mu_warmup_steps=2).train(range(1, 11))
    assert [(batch.metrics["chord/mu"], len(rows)) for batch, rows in seen[:3]] == [(0, 0), (0.45, 2), (0.9, 2)]
    assert sorted(row.prompt_ids[0] for _, rows in seen[1:6] for row in rows) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize("done", range(6))
def test_a_run_goes_on_from_its_state_as_if_it_had_never_stopped(done):
    flags = {"steps_per_generation": 2, "num_iterations": 2, "dynamic_sample": True, "overlong_filter": True}
    whole, first, second = (Run(lambda group: group % 3 > 0, chord_sft_dataset=["s"], **flags) for _ in range(3))
    before = first.train(range(1, done + 1))
    second.buffer.restore(json.loads(json.dumps(first.buffer.state())))
    assert without_columns(before + second.train(range(done + 1, 11))) == without_columns(whole.train(range(1, 11)))


def test_a_reward_that_fails_while_resampling_leaves_the_state_as_it_was():
    run = Run(lambda group: 1 // (group - 4) > 0 or group < 2, dynamic_sample=True)
    run.train([1])
    state = run.buffer.state()
    with pytest.raises(ZeroDivisionError):
        run.train([2])
    assert run.buffer.state() == state


def test_a_half_used_batch_is_finished_under_other_data_and_sizes():
    run, branch = Run(num_iterations=2), Run(prompts=[Prompt("c", 0, (), {}, "", (9,))], global_batch_size=6)
    run.train([1])
    branch.buffer.restore(run.buffer.state())
    second, (third, _) = branch.train([2, 3])
    assert without_columns([second]) == without_columns(run.train([2]))
    assert (groups_of(third), third.steps, third.samples[0].prompt.dataset) == ([2, 3, 4], (3,), "c")


def sampled_by_step(run, steps):
    """How many groups have been begun as each step's training starts."""
    counts = []
    for step in steps:
        run.train([step])
        counts.append(len(run.sampled))
    return counts


def test_the_next_generation_is_begun_before_the_last_update_of_this_one_and_no_sooner():
    assert sampled_by_step(Run(async_generate=True), range(1, 4)) == [4, 6, 8]
    run = Run(async_generate=True, steps_per_generation=2, num_iterations=2)
    assert sampled_by_step(run, range(1, 9)) == [4, 4, 4, 8, 8, 8, 8, 12]
    assert run.measured == []


@pytest.mark.parametrize("flags", [{}, {"kl_in_reward": True}])
def test_the_old_policy_of_an_async_batch_is_the_sampler(flags):
    run = Run(async_generate=True, overlong_filter=True, **flags)
    (_, (batch, _)) = run.train([1, 2])
    assert [sample.old_logprobs for sample in batch.samples[:2]] == [(-0.1, -0.2), ()]
    assert run.measured == []


def saved(run):
    run.buffer.wait_for_prefetch()
    return json.loads(json.dumps(run.buffer.state()))


@pytest.mark.parametrize("done", range(1, 4))
def test_what_was_sampled_ahead_is_saved_and_not_sampled_again(done):
    flags = {"async_generate": True, "dynamic_sample": True, "num_iterations": 2}
    whole, first, second = (Run(lambda group: group % 3 > 0, **flags) for _ in range(3))
    before = first.train(range(1, done + 1))
    second.buffer.restore(saved(first))
    assert without_columns(before + second.train(range(done + 1, 7))) == without_columns(whole.train(range(1, 7)))
    assert first.sampled + second.sampled == whole.sampled


def test_what_was_sampled_ahead_keeps_the_prompts_that_a_scheduler_made():
    class Editing(Run):
        def score(self, prompts):
            return super().score([(group, replace(prompt, ids=(*prompt.ids, 7))) for group, prompt in prompts])

    first, second = Editing(async_generate=True), Editing(async_generate=True, reward_workers=3)
    first.train([1])
    second.buffer.restore(saved(first))
    assert without_columns(second.train([2])) == without_columns(first.train([2]))
    assert [group for group, _ in second.sampled] == [4, 5]


@pytest.mark.parametrize(
    "flags",
    [
        {"global_batch_size": 6},
        {"num_generations": 4, "global_batch_size": 8},
        {"async_generate": False},
        {"prompts": PROMPTS[::-1]},
        {"temperature": 0.5},  # the stored log-probabilities would be another policy's
        {"reward_funcs": ["r", "s"]},
        {"multi_turn_scheduler": "echo"},
    ],
)
def test_what_was_sampled_ahead_is_sampled_again_where_a_resume_asks_for_something_else(flags):
    first, second = Run(async_generate=True), Run(**{"async_generate": True} | flags)
    first.train([1])
    second.buffer.restore(saved(first))
    assert saved(second)["ahead"] is None


def test_a_failure_ahead_lets_this_step_be_saved_and_stops_the_next():
    class Failing(Run):
        def generate_async(self, prompts):
            return fail

    def fail():
        raise CollectiveError("the reward broke")

    run, resumed = Failing(async_generate=True), Run(async_generate=True)
    run.train([1])
    resumed.buffer.restore(saved(run))
    with pytest.raises(CollectiveError, match="the reward broke"):
        run.train([2])
    assert groups_of(resumed.train([2])[0][0]) == [2, 3]

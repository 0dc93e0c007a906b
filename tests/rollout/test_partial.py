"""Partial rollouts through the real buffer and loop, with a sampler that writes completions of scripted lengths."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from hybrid_grpo.algorithm.validate import max_carried_age, resolve_algorithm
from hybrid_grpo.buffer import RolloutBuffer
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError, collect_notices
from hybrid_grpo.records import Prompt, Score, ScoredGroup, derive_seed
from hybrid_grpo.reporting.health import WINDOW, HealthChecks
from hybrid_grpo.rollout.base import Replica, Request, Response, SamplingOptions
from hybrid_grpo.rollout.carried import PartialCompletion
from hybrid_grpo.rollout.driver import SamplingContext
from hybrid_grpo.rollout.generate import sample_groups
from hybrid_grpo.rollout.partial import PartialRollout, PartialRolloutLimits
from hybrid_grpo.rollout.stats import RolloutStats, rollout_metrics
from tests.support.tiny import write_tiny_model
from tests.test_buffer import Run

PROMPTS = [Prompt("a", row, (), {}, "", (row,)) for row in range(500)]
OPTIONS = SamplingOptions(60, 1.0, 1.0, 0, ())


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return AutoTokenizer.from_pretrained(write_tiny_model(tmp_path_factory.mktemp("model")))


def length_of(seed):
    return min(int(random.Random(seed).lognormvariate(1.5, 1.3)) + 1, OPTIONS.max_tokens)


class ScriptedSampler:
    """A token is its position in the completion, and its log-probability is minus the policy version."""

    replica, policy_version = Replica(0, 1, True, None), 0

    def __init__(self):
        self.running = {}

    def submit(self, requests):
        self.running |= {request: [] for request in requests}

    def step(self):
        for request, ids in self.running.items():
            ids.append(len(request.prompt_ids) - 1 + len(ids))
        return self._end([each for each, ids in self.running.items() if ids[-1] + 1 == length_of(each.seed)], "stop")

    def pause(self):
        return self._end(list(self.running), "length")

    def abort(self):
        self.running = {}

    def _end(self, requests, reason):
        ended = [(request.id, tuple(self.running.pop(request))) for request in requests]
        return [Response(number, ids, (-self.policy_version,) * len(ids), reason) for number, ids in ended]


class PartialRun(Run):
    def __init__(self, tokenizer, varies=lambda group: True, **flags):
        super().__init__(varies, PROMPTS, **{"partial_rollouts": True, "global_batch_size": 8} | flags)
        self.buffer = RolloutBuffer(self.settings, PROMPTS, ())
        self.tokenizer, self.sampler, self.on_group = tokenizer, ScriptedSampler(), lambda group: None

    def generate(self, prompts):
        batch, context = self.settings.batch, SamplingContext(OPTIONS, 0, self.tokenizer, self.sampler.policy_version)
        if not batch.partial_rollouts:
            return sample_groups(
                self.sampler, prompts, num_generations=2, options=OPTIONS, seed=0, tokenizer=self.tokenizer
            )
        limits = PartialRolloutLimits(batch.generation_batch_size // 2, 2, max_carried_age(batch, 1))
        parts = dict(prompts), self.buffer.carried, limits, context, self.on_group, RolloutStats()
        return PartialRollout(self.sampler, World.alone(), *parts).run()

    def score(self, groups):
        rewards = [(0.0, float(self.varies(group.id))) for group in groups]
        return [
            ScoredGroup(g, tuple(Score({"r": r}, r) for r in pair)) for g, pair in zip(groups, rewards, strict=True)
        ]

    def log(self, step, samples, metrics):
        self.sampler.policy_version = step
        self.seen += [(step, sample) for sample in samples]

    def resumed(self, **flags):
        self.buffer.prepare_state(World.alone())
        other = PartialRun(self.tokenizer, self.varies, **flags)
        other.buffer.restore(json.loads(json.dumps(self.buffer.state())))
        other.sampler.policy_version = self.sampler.policy_version
        return other


def groups_in(seen):
    return sorted({sample.group for _, sample in seen})


def staleness(seen):
    return max(step - 1 - sample.completion.policy_version for step, sample in seen)


@pytest.mark.parametrize(
    ("flags", "groups"),
    [({}, 80), ({"max_staleness": 1}, 80), ({"max_staleness": 3, "num_iterations": 2}, 40)],
)
def test_every_prompt_is_trained_on_whole_and_within_the_staleness_limit(tokenizer, flags, groups):
    run = PartialRun(tokenizer, **flags)
    seen = run.train(range(1, 21))
    assert groups_in(seen) == list(range(groups)) and not run.buffer.carried.current
    assert staleness(seen) == run.settings.batch.max_staleness
    for index, (_, sample) in enumerate(seen):
        completion = sample.completion
        assert list(completion.ids) == list(range(length_of(derive_seed(0, sample.group, index % 2))))
        changes = [(at, -p) for at, p in enumerate(completion.logprobs) if not at or p != completion.logprobs[at - 1]]
        assert changes == list(completion.policy_versions or [(0, completion.policy_version)])
        assert sample.old_is_rollout and list(sample.old_logprobs) == list(completion.logprobs)


def test_dynamic_sampling_drops_only_the_groups_whose_rewards_are_equal(tokenizer):
    run = PartialRun(tokenizer, lambda group: group % 3, dynamic_sample=True, max_staleness=1)
    seen = run.train(range(1, 20))
    trained, still_open = groups_in(seen), set(run.buffer.carried.current)
    assert trained == [group for group in range(max(trained) + 1) if group % 3 and group not in still_open]
    assert staleness(seen) == 1


def test_a_failed_rollout_is_saved_as_it_was_before_and_resumes_as_an_unbroken_run(tokenizer):
    def fail(group):
        raise UserError("no")

    unbroken = PartialRun(tokenizer).train(range(1, 9))
    run = PartialRun(tokenizer)
    first, run.on_group = run.train(range(1, 4)), fail
    with pytest.raises(UserError, match="no"):
        run.train(range(4, 9))
    assert not run.sampler.running
    rest = run.resumed().train(range(4, 9))
    assert [(step, each.group, each.completion) for step, each in first + rest] == [
        (step, each.group, each.completion) for step, each in unbroken
    ]


@pytest.mark.parametrize("flags", [{"partial_rollouts": False}, {"max_staleness": 1}, {"global_batch_size": 2}])
def test_a_resume_with_other_settings_samples_the_open_groups_again_and_drops_none(tokenizer, flags):
    run = PartialRun(tokenizer)
    first = run.train(range(1, 4))
    with collect_notices() as notices:
        rest = run.resumed(**flags).train(range(4, 21))
    assert "4 open groups from --partial_rollouts are sampled again" in notices[0]
    assert min(sample.completion.policy_version for _, sample in rest) == 3
    assert groups_in(first + rest) == list(range(len(first + rest) // 2))


def test_a_stop_word_that_spans_a_pause_ends_the_completion_and_the_earlier_routes_stay(tokenizer):
    start = Request(0, (1, 2), 0, replace(OPTIONS, stop_words=("END",)))
    completion = PartialCompletion()
    for version, text in enumerate(["xE", "NDyz"]):
        ids = tuple(tokenizer.convert_tokens_to_ids(list(text)))
        routes = bytes([version]) * 3 * (len(completion.continued(start).prompt_ids) + len(ids) - 1)
        completion = completion.extended(
            start, Response(0, ids, (0.0,) * len(ids), "length", 0, routes), version, tokenizer
        )
    done = completion.finished(start.options, tokenizer)
    assert (done.text, done.finish_reason, done.policy_versions) == ("xEND", "stop", ((0, 0), (2, 1)))
    assert done.routes == b"\0" * 3 * 3 + b"\1" * 3 * 2


def settings_with(**flags):
    return Settings.from_flat({"model": "m", "dataset": ["a"], "reward_funcs": ["r"]} | flags)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"multi_turn_scheduler": "calculator"}, "can't pause the episodes of the scheduler calculator"),
        ({"async_generate": True}, "can't be combined with --async_generate"),
        ({"num_iterations": 8}, "give --max_staleness 15 or more"),
    ],
)
def test_what_cannot_be_paused_is_refused(flags, words):
    with pytest.raises(UserError, match=words):
        resolve_algorithm(settings_with(partial_rollouts=True, **flags), 1)


def test_a_staleness_limit_that_leaves_nothing_to_carry_turns_it_off_with_a_notice():
    with collect_notices() as notices:
        resolved = resolve_algorithm(settings_with(partial_rollouts=True, max_staleness=0), 1)
    assert not resolved.batch.partial_rollouts and "give --max_staleness 1 or more" in notices[0]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_sampler_that_mostly_waits_for_one_completion_gets_the_suggestion(is_remote):
    stats, replica = RolloutStats(seconds=1), SimpleNamespace(is_remote=is_remote, capacity=None)
    lengths = [2] * 7 + [10]
    for step in range(1, 11):
        finished = [Response(0, (0,) * step, (), "stop")] * lengths.count(step)
        stats.add_step(replica, sum(length >= step for length in lengths), finished)
    metrics = rollout_metrics([[stats]])
    assert (metrics["rollout/decode_steps"], metrics["rollout/frac_low_occupancy"]) == (10, 0.8)
    for partial in (False, True):
        checks = HealthChecks(settings_with(partial_rollouts=partial))
        warnings = [checks.check(metrics) for _ in range(WINDOW)][-1]
        assert ("--partial_rollouts true" in warnings.get("low_occupancy", "")) != partial

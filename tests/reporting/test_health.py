import json

import pytest

from hybrid_grpo.config.settings import Settings
from hybrid_grpo.reporting.health import HealthChecks

GAP, CUT, FLAT = "rollout/logprob_gap", "completions/clipped_ratio", "frac_reward_zero_std"


def warned(steps, **flags):
    """By step. The run is resumed after each."""
    settings, state, found = Settings.from_flat({"model": "m", "reward_funcs": ["f"], **flags}), {}, []
    for step, metrics in enumerate(steps, start=1):
        symptoms = HealthChecks(settings)
        symptoms.restore(json.loads(json.dumps(state)))
        found += [(step, topic, text) for topic, text in symptoms.check(metrics).items()]
        state = symptoms.state()
    return found


@pytest.mark.parametrize(
    ("name", "values", "step", "topic", "phrases"),
    [
        (CUT, [0.1] * 5 + [0.8] * 9, 8, "truncated", ["80%", "--max_completion_length"]),
        (FLAT, [1.0] * 9, 5, "flat_groups", ["100%", "--num_generations"]),
        (GAP, [0.01] * 5 + [0.09] * 9, 8, "sampler_gap", ["from 0.01 to 0.09", "--learning_rate"]),
        ("entropy", [1.5, 1, 0.6, 0.4, 0.2, 0.1, 0.1, 0.1], 7, "entropy", ["from 1.5 to 0.2", "--epsilon_high"]),
        ("entropy", [1, None, 1, 0.1, None, 0.1, 0.1], 7, "entropy", []),
    ],
)
def test_a_symptom_is_said_once_with_what_to_try(name, values, step, topic, phrases):
    ((*found, text),) = warned([{name: value} for value in values])
    assert found == [step, topic]
    assert all(phrase in text for phrase in phrases), text


def test_a_healthy_run_with_odd_steps_and_missing_metrics_gets_none():
    usual, odd = {CUT: 0.2, FLAT: 0.4, GAP: 0.012, "entropy": 0.5}, {CUT: 1, FLAT: 1, GAP: 2, "entropy": 0}
    assert warned([usual, usual, {}, usual, odd] * 8) == []
    assert warned([{GAP: 1e-7 * step**2} for step in range(50)]) == []
    assert warned([{FLAT: 0.9, "dynamic_sample/frac_flat_kept": 0}] * 9) == []


def test_asynchronous_generation_is_allowed_its_natural_gap():
    natural = [{GAP: value} for value in [0, 0.01, 0.02, 0.04, 0.06] + [0.1] * 9]
    assert len(warned(natural)) == 1
    assert warned(natural, async_generate=True) == []
    ((_, _, text),) = warned(natural + [{GAP: 0.4}] * 5, async_generate=True)
    assert "--async_generate off" in text

import pytest

from hybrid_grpo.algorithm.validate import describe_algorithm, resolve_algorithm
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.errors import UserError, collect_notices


def asked(**flags):
    return Settings.from_flat({"model": "m", "dataset": ["d"], "reward_funcs": ["r"]} | flags)


def notices_for(settings, processes):
    with collect_notices() as notices:
        resolve_algorithm(settings, processes)
    return notices


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ({}, {"scale_rewards": "group", "kl_in_reward": False, "epsilon_high": 0.2, "generation_batch_size": 8}),
        ({"advantage_estimator": "rloo"}, {"scale_rewards": "none", "kl_in_reward": True}),
        ({"advantage_estimator": "reinforce_plus_plus", "beta": 0}, {"scale_rewards": "batch", "kl_in_reward": False}),
        ({"advantage_estimator": "rloo", "kl_in_reward": False}, {"kl_in_reward": False}),
        ({"loss_type": "cispo"}, {"epsilon_high": 5}),
        ({"chord_sft_dataset": ["s"], "global_batch_size": 24}, {"chord_sft_global_batch_size": 3}),
        (
            {"chord_sft_dataset": ["s"], "chord_sft_per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
            {"chord_sft_global_batch_size": 24},
        ),
    ],
)
def test_what_is_left_out_is_chosen_and_then_holds_for_any_number_of_processes(flags, chosen):
    with collect_notices() as notices:
        settings = resolve_algorithm(asked(**flags), 4)
    assert ({name: settings.flat()[name] for name in chosen}, notices) == (chosen, [])
    assert resolve_algorithm(settings, 64) == settings


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"loss_type": "drgrpo"}, "Did you mean dr_grpo"),
        ({"advantage_estimator": "gae"}, "Use one of: grpo, rloo, reinforce_plus_plus"),
        ({"rollout_importance_sampling_mode": "token"}, "--rollout_importance_sampling_mode token is unknown"),
        ({"scale_rewards": "gdpo", "advantage_estimator": "rloo"}, "--advantage_estimator rloo"),
        ({"scale_rewards": "gdpo", "kl_in_reward": True}, "--kl_in_reward"),
        ({"delta": 0.5}, "--delta 0.5 is the cap on the ratio itself"),
        ({"rollout_importance_sampling_floor": 3}, "is over --rollout_importance_sampling_threshold"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        resolve_algorithm(asked(**flags), 1)


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ({"loss_type": "cispo", "epsilon_high": 0.28}, {"epsilon": 0.2}),
        ({"loss_type": "sapo", "tau_neg": 2}, {"delta": 2}),
        ({"delta": 2}, {"tau_pos": 2}),
        ({"beta": 0}, {"kl_in_reward": True}),
        ({"advantage_estimator": "rloo"}, {"use_bias_correction_kl": True}),
        ({}, {"gdpo_epsilon": 1e-4}),
        ({}, {"rollout_importance_sampling_threshold": 3}),
        ({}, {"max_resample_times": 2}),
        ({}, {"chord_mu_peak": 0.5}),
        ({"generation_batch_size": 24}, {"steps_per_generation": 2}),
        ({"global_batch_size": 8}, {"gradient_accumulation_steps": 16}),
        ({"global_batch_size": 8}, {"per_device_train_batch_size": 16}),
        ({"chord_sft_dataset": ["s"], "chord_sft_global_batch_size": 3}, {"chord_sft_per_device_train_batch_size": 2}),
        ({"max_steps": 5}, {"num_train_epochs": 1}),
        ({"lr_scheduler_type": "constant", "warmup_ratio": 0}, {"warmup_steps": 2}),
        ({"warmup_steps": 2}, {"warmup_ratio": 0.1}),
    ],
)
def test_a_flag_that_does_nothing_gets_a_notice(flags, idle):
    (notice,) = notices_for(asked(**flags, **idle), 1)
    assert notice.startswith(f"--{next(iter(idle))} has no effect ")


def test_the_settings_that_a_run_recorded_get_no_notice_until_one_is_changed_in_vain():
    first = asked(gradient_accumulation_steps=3, steps_per_generation=6)
    chosen = resolve_algorithm(first, 4).changed(max_steps=9).flat()
    recorded = {name: value for name, value in chosen.items() if value is not None}  # as --config reads it
    assert notices_for(Settings.from_flat(recorded), 4) == []
    (notice,) = notices_for(Settings.from_flat(recorded | {"tau_pos": 2}), 4)
    assert notice.startswith("--tau_pos has no effect")


def test_the_summary_shows_each_rounding():
    settings = asked(gradient_accumulation_steps=3, steps_per_generation=4, num_iterations=2)
    lines = dict(describe_algorithm(settings.batch, resolve_algorithm(settings, 4), 4))
    assert lines["batch"].endswith("x 4 processes = 12 completions a step, rounded up to 16: 2 prompts x 8")
    assert lines["rollout"] == (
        "32 completions at once (4 per generation / 3 accumulated, rounded up to whole steps), "
        "for 4 steps with num_iterations 2"
    )

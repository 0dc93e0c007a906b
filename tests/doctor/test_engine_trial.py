from hybrid_grpo.doctor.trial import Trial
from tests.support.tiny import write_tiny_model


def test_a_lora_trial_gives_the_job_of_a_full_trial_for_transformer_engines_check(tmp_path):
    trial, flags = Trial(tmp_path), {}
    write_tiny_model(trial.model)
    for tuner in ("full", "lora"):
        trial.write_job(128, 2, [5], {"tuner_type": tuner})
        flags[tuner] = trial.read_flags()
    assert (
        trial.full_tuning_flags() == flags["full"] and flags["lora"]["learning_rate"] != flags["full"]["learning_rate"]
    )

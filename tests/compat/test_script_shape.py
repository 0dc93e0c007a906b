"""What TRL scripts do around `train()`: callbacks, evaluation, a PeftModel, TRL's own config, and their last lines."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState

from hybrid_grpo import GRPOConfig, GRPOTrainer
from hybrid_grpo.errors import UserError, collect_notices
from tests.cli.test_launchers import run as launch
from tests.compat.test_scripts import CHATS, SMALL, edited, same_weights
from tests.support.command import read_lines
from tests.support.hub_uploads import TOKEN, serving_hub, using_hub
from tests.support.ranks import in_fresh_process
from tests.support.replay import assert_replays, load
from tests.support.rewards import checksum
from tests.support.tiny import write_tiny_model

HELD = [{"prompt": [{"role": "user", "content": f"Held {i}"}], "number": -1} for i in range(2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


def with_adapter(model, name="default", **options):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **options), name)


class Recorder(TrainerCallback):
    def __init__(self):
        self.events = []

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)
        return lambda args, state, control, **others: self.events.append(f"{name[3:]} {state.global_step}")


def stop_early(folder, run, url):
    def best_at_step_two(completion_ids, number, trainer_state):
        if number[0] >= 0:
            return checksum(completion_ids)
        return [-abs(trainer_state.global_step - 2)] * len(number)

    class SavesACopy(TrainerCallback):
        def on_save(self, args, state, control, model, **others):
            trainer.save_model(run / f"copy-{state.global_step}")
            with pytest.raises(UserError, match="Megatron-Core holds its weights"):
                model.generate()

    intervals = {"max_steps": 9, "save_steps": 3, "logging_steps": 9, "eval_strategy": "steps", "eval_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "rewards/best_at_step_two/mean"}
    config = GRPOConfig(run, **SMALL | intervals | best, save_total_limit=1, push_to_hub=True, hub_token=TOKEN)
    recorder = Recorder()
    trainer = GRPOTrainer(folder, best_at_step_two, config, CHATS, HELD, callbacks=[recorder, SavesACopy])
    trainer.add_callback(EarlyStoppingCallback(2))
    with using_hub(url, token=""):
        result = trainer.train()
        trainer.log_metrics("train", result.metrics)
        trainer.save_metrics("train", result.metrics)
        trainer.save_metrics("eval", trainer.evaluate())
        trainer.save_state()
        trainer.push_to_hub(dataset_name="org/rows", tags="mine")
    trainer.end()
    return recorder.events, result


def test_early_stopping_keeps_the_best_model_and_pushes_it(folder, tmp_path):
    with serving_hub() as hub:
        events, result = in_fresh_process(stop_early, folder, tmp_path, hub.url)
    assert ", ".join(events) == (
        "init_end 0, train_begin 0, epoch_begin 0, "
        "step_begin 0, step_end 1, log 1, log 1, evaluate 1, save 1, "
        "step_begin 1, step_end 2, log 2, evaluate 2, save 2, "
        "step_begin 2, step_end 3, log 3, evaluate 3, save 3, epoch_end 3, epoch_begin 3, "
        "step_begin 3, step_end 4, log 4, evaluate 4, save 4, epoch_end 4, log 4, "
        "train_end 4, evaluate 4, push_begin 4"
    )
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    state = TrainerState.load_from_json(tmp_path / "trainer_state.json")
    assert (state.global_step, state.best_metric, state.best_model_checkpoint) == (4, 0, str(tmp_path / "checkpoint-2"))
    assert state.log_history == read_lines(tmp_path / "logging.jsonl")
    results = json.loads((tmp_path / "all_results.json").read_text())
    assert results.items() >= result.metrics.items() and results["eval_reward"] == 0
    assert results["train_samples_per_second"] == pytest.approx(4 * 8 / results["train_runtime"], abs=1e-3)

    weights = (tmp_path / "checkpoint-2/model.safetensors").read_bytes()
    assert weights == (tmp_path / "copy-2/model.safetensors").read_bytes()
    assert [files["model.safetensors"] for _, files in hub.commits] == [weights] * 2
    assert hub.commits[1][1].keys() == {"README.md", *(path.name for path in folder.iterdir())}
    assert b"org/rows" in hub.commits[1][1]["README.md"]
    assert TOKEN not in (tmp_path / "args.json").read_text()


class Pruned(Exception):
    pass


def fail_in_a_callback(folder, run):
    class Fails(TrainerCallback):
        def on_step_end(self, *arguments, **others):
            raise Pruned

    trainer = GRPOTrainer(folder, checksum, GRPOConfig(run, **SMALL | {"save_steps": 9}), CHATS, callbacks=[Fails])
    with pytest.raises(Pruned):
        trainer.train()
    assert same_weights(trainer.model, load(run / "checkpoint-1"))


def resume(folder, run):
    trainer = GRPOTrainer(folder, checksum, GRPOConfig(run, **SMALL | {"save_steps": 9}), CHATS)
    result = trainer.train(resume_from_checkpoint=True)
    assert (result.global_step, trainer.state.log_history) == (2, read_lines(run / "logging.jsonl"))
    assert same_weights(trainer.model, load(run / "checkpoint-2"))


def test_a_callbacks_exception_reaches_the_script_after_a_save_that_resumes(folder, tmp_path):
    in_fresh_process(fail_in_a_callback, folder, tmp_path)
    (tmp_path / "checkpoint-2").mkdir()  # damaged, so the resumed run saves another under that name
    with (tmp_path / "logging.jsonl").open("a") as log:
        log.write('{"step": 2, "loss": 7}\n{"step": 3, "lo\0\n')
    in_fresh_process(resume, folder, tmp_path)


def train_a_peft_model(folder, run, url):
    model = with_adapter(edited(folder), "sft", use_rslora=True)
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    config = GRPOConfig(run, **SMALL, **evaluation, beta=0.3, push_to_hub=True)
    trainer = GRPOTrainer(model, checksum, config, CHATS, HELD)
    before = trainer.evaluate()
    with using_hub(url):
        trainer.train()
    after = trainer.evaluate(list(HELD), metric_key_prefix="test")  # a new list, so it samples again
    trainer.save_model(run / "final")
    assert trainer.model is model
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(3 if parameter.requires_grad else 1)
    return before["eval_reward"], after["test_reward"], trainer.evaluate()["eval_reward"]


def test_a_peft_model_starts_from_its_adapter_and_survives_a_failed_upload(folder, tmp_path):
    with serving_hub() as hub:
        hub.commit_status = 403
        before, after, changed = in_fresh_process(train_a_peft_model, folder, tmp_path, hub.url)
    args, log = json.loads((tmp_path / "args.json").read_text()), read_lines(tmp_path / "logging.jsonl")
    assert [line["eval_reward"] for line in log if "eval_reward" in line] == [before, after]
    assert changed != after
    assert next(line["kl"] for line in log if "kl" in line) == pytest.approx(0, abs=1e-7)  # the reference has it too
    start = PeftModel.from_pretrained(load(args["model"]), args["adapters"], "sft")
    assert same_weights(start, with_adapter(edited(folder), "sft", use_rslora=True))
    final, last = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("final/sft", "checkpoint-2"))
    torch.testing.assert_close(final, last, rtol=0, atol=0)
    assert not list(tmp_path.glob(".evaluate-*"))
    assert_replays(tmp_path)


class Game:
    def reset(self, **columns):
        return " Go."

    def get_reward(self):
        return 0.25


def only_evaluate(folder, run):
    config = GRPOConfig(run, **SMALL)
    plain = GRPOTrainer(folder, checksum, config, eval_dataset={"a": HELD, "b": CHATS})
    assert (plain.evaluate()["eval_rows"], plain.evaluate("a")["eval_rows"]) == (7, 2)
    with pytest.raises(UserError, match="train_dataset is required"):
        plain.train()
    playing = GRPOTrainer(folder, None, config, environment_factory=Game)
    with pytest.raises(UserError, match="no rows to evaluate on"):
        playing.evaluate()
    assert playing.evaluate(HELD)["eval_rewards/Game/mean"] == 0.25


def test_a_script_can_evaluate_without_training(folder, tmp_path):
    in_fresh_process(only_evaluate, folder, tmp_path)
    assert not list(tmp_path.iterdir())


def merged(model):
    model.merge_adapter()
    return model


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (lambda base: {"model": with_adapter(base).requires_grad_(False)}, "is_trainable=True"),
        (lambda base: {"model": with_adapter(base).requires_grad_()}, "only its adapter can be trained"),
        (lambda base: {"model": merged(with_adapter(base))}, "not merged"),
        (lambda base: {"model": with_adapter(base, use_dora=True)}, "The model's adapter_config.json has use_dora"),
        (lambda base: {"model": with_adapter(base), "peft_config": LoraConfig()}, "Leave out peft_config"),
        (lambda base: {"callbacks": [print]}, "Give transformers.TrainerCallback"),
        (lambda base: {"args": GRPOConfig(metric_for_best_model="loss")}, "rewards and no loss"),
        (lambda base: {"args": GRPOConfig(load_best_model_at_end=True)}, "needs evaluations"),
        (lambda base: {"args": {"beta": 0}}, "Give a GRPOConfig"),
        (lambda base: {"train_dataset": None, "environment_factory": object}, "Give max_steps"),
    ],
)
def test_a_mistake_is_refused_at_once(folder, arguments, phrase):
    with pytest.raises(UserError, match=phrase):
        GRPOTrainer(**{"model": folder, "reward_funcs": checksum, "train_dataset": CHATS} | arguments(load(folder)))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"gradient_accumulation_steps": 4, "beta": 0.1, "eval_strategy": "steps", "eval_steps": 0.5, "bf16": False},
        {"steps_per_generation": 4, "use_vllm": True, "gradient_checkpointing": False, "save_strategy": "epoch"},
    ],
)
def test_trls_own_config_means_what_ours_does(arguments):
    import trl

    @dataclasses.dataclass
    class Recipe(trl.GRPOConfig):
        learning_rate: float = 3e-6
        system: str = "the script's own field"

    def translated(config):
        with collect_notices() as notices:
            settings, _ = GRPOTrainer("org/model", checksum, config, CHATS, HELD)._script().translated(None)
        return settings.flat(), notices

    arguments = {"use_cpu": True, "bf16": True, "report_to": []} | arguments
    assert translated(Recipe(**arguments)) == translated(GRPOConfig(**arguments, learning_rate=3e-6))
    with pytest.raises(UserError, match="min_p"):
        translated(Recipe(**arguments | {"min_p": 0.1, "top_k": 5}))


def test_a_recipe_runs_on_two_ranks_and_one_ranks_callback_stops_both(folder, tmp_path):
    recipe = SMALL | {"output_dir": "run", "max_steps": 9, "save_steps": 9, "tensor_model_parallel_size": 2}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"model_name_or_path": str(folder)}))
    script = Path(__file__).with_name("recipe_script.py")
    words = ["torchrun", "--nproc-per-node", "2", script, "--config", "recipe.yaml", "--use_vllm"]
    result = launch(words, tmp_path, private_network=True)
    assert result.returncode == 0, result.stdout
    first, second = (json.loads((tmp_path / f"seen-{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert (first["steps"], first["logged"], first["saved"]) == (2, [1, 2], [1, 2])
    assert first["before"] != first["after"]
    assert same_weights(load(tmp_path / "run"), load(tmp_path / "run/checkpoint-2"))

"""--dry_run, on a model with no weights, and with the kinds of command that ms-swift's users bring."""

import json
import shlex

import pytest

from tests.support.command import hybrid_grpo
from tests.support.stdout import streams
from tests.support.tiny import write_tiny_model

PLUGIN = """
import subprocess

print("loading")
subprocess.run(["echo", "a child talks"])


def brevity(completions):
    return [-len(text) for text in completions]
"""
SCHEDULER = """
from swift.infer_engine.protocol import RolloutInferRequest
from swift.rollout import MultiTurnScheduler, multi_turns


class AskAgain(MultiTurnScheduler):
    def step(self, request: RolloutInferRequest, choice, turn):
        request.messages.append({"role": "user", "content": "Are you sure?"})
        return {"infer_request": request}


multi_turns["ask_again"] = AskAgain
"""
BASE = "rlhf --rlhf_type grpo --model ../model --dataset sums.jsonl --reward_funcs accuracy --max_completion_length 64"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("dry")
    (write_tiny_model(root / "model") / "model.safetensors").unlink()
    (folder := root / "work").mkdir()
    rows = ({"problem": f"{i} + 1?", "solution": str(i + 1)} for i in range(200))
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "plugin.py").write_text(PLUGIN)
    (folder / "scheduler.py").write_text(SCHEDULER)
    return folder


@pytest.fixture
def dry_run(folder, monkeypatch):
    monkeypatch.chdir(folder)

    def dry_run(flags, **variables):
        before = set(folder.iterdir())
        out, err = streams([*shlex.split(f"{BASE} {flags}"), "--dry_run"], PYTHONDONTWRITEBYTECODE="1", **variables)
        assert {path.name for path in set(folder.iterdir()) - before} <= {"__pycache__"}
        return json.loads(out) if out else None, err

    return dry_run


def test_stdout_is_one_object_whatever_a_plugin_prints_and_it_serves_as_a_config(dry_run, tmp_path):
    settings, err = dry_run("--external_plugins plugin.py --reward_funcs brevity --eval_steps 9", NPROC_PER_NODE="4")
    assert (err.count("loading"), err.count("a child talks")) == (1, 1)
    expected = {"global_batch_size": 8, "max_steps": 198 * 3, "split_dataset_ratio": 0.01, "num_generations_eval": 8}
    assert {name: settings[name] for name in expected} == expected
    assert settings["data"]["rows"] == 198
    (tmp_path / "args.json").write_text(json.dumps(settings))
    again, _ = streams(["train", "--config", tmp_path / "args.json", "--dry_run"], NPROC_PER_NODE="4")
    assert json.loads(again) == settings


def test_the_rows_that_are_kept_are_counted_and_one_is_shown(dry_run):
    settings, err = dry_run("--max_length 26")
    assert settings["data"] == {"rows": 100, "prompt_tokens": 10 * 25 + 90 * 26}  # 19 are the template's
    assert "(sums.jsonl, line 1; 25 tokens) ---\n<|im_start|>user\n0 + 1?<|im_end|>\n<|im_start|>assistant\n" in err


def test_under_a_launcher_only_the_first_rank_answers_and_waits_for_no_other(dry_run):
    first, _ = dry_run("--per_device_train_batch_size 8", RANK="0", LOCAL_RANK="0", WORLD_SIZE="2")
    assert first["global_batch_size"] == 16
    assert dry_run("", RANK="1", LOCAL_RANK="1", WORLD_SIZE="2") == (None, "")


def test_gpus_stands_for_the_processes(dry_run):
    settings, _ = dry_run("--gpus 8 --per_device_train_batch_size 4")
    assert (settings["global_batch_size"], settings["torch_dtype"]) == (32, "bfloat16")


@pytest.mark.parametrize(
    ("flags", "expected", "noticed"),
    [
        (
            "--use_hf --infer_backend vllm --vllm_device auto --deepspeed zero2 --ds3_gather_for_generation false "
            "--eval_steps 50 --per_device_eval_batch_size 2 --dataloader_num_workers 2 --dataset_num_proc 2",
            {"use_vllm": True, "eval_steps": 50},
            "vllm_device deepspeed ds3_gather_for_generation per_device_eval_batch_size dataloader_num_workers "
            "dataset_num_proc",
        ),
        (
            "--train_type lora --target_modules q_proj --use_hf false --num_generations_eval 2 --save_total_limit 3",
            {"tuner_type": "lora", "eval_steps": None},
            "use_hf num_generations_eval",
        ),
        (
            "--val_dataset sums.jsonl#5 --split_dataset_ratio 0.1 --save_steps 7 --eval_temperature 0",
            {"eval_steps": 7, "num_generations_eval": 1, "split_dataset_ratio": 0, "eval_pass_reward": "accuracy"},
            "split_dataset_ratio",
        ),
    ],
    ids=["engines", "lora", "validation"],
)
def test_a_flag_does_its_job_or_gets_a_notice(dry_run, flags, expected, noticed):
    settings, err = dry_run(flags)
    assert {name: settings[name] for name in expected} == expected
    notices = [line.split()[1] for line in err.splitlines() if line.startswith("notice   --")]
    assert sorted(notices) == sorted(f"--{name}" for name in noticed.split())


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--tuner_type lora --target_modules qproj", "Did you mean q_proj?"),
        ("--infer_backend pt --use_vllm true", "contradicts --use_vllm"),
        ("--eval_steps 5 --split_dataset_ratio 0", "leaves no rows to evaluate on"),
        ("--eval_on_start --use_vllm --eval_temperature 3", "--eval_temperature: vLLM takes at most"),
        ("--reward_funcs brevity", "brevity"),
        ("--external_plugins scheduler.py --multi_turn_scheduler askagain", "Did you mean ask_again?"),
    ],
)
def test_a_dry_run_finds_a_mistake(folder, monkeypatch, flags, phrase):
    monkeypatch.chdir(folder)
    outcome = hybrid_grpo(shlex.split(f"{BASE} {flags} --dry_run true"))
    assert outcome.status == 2
    assert phrase in outcome.output


def test_an_episodes_length_is_chosen_and_planned_for(dry_run):
    settings, _ = dry_run("--external_plugins scheduler.py --multi_turn_scheduler ask_again --max_turns 2 --use_vllm")
    assert settings["max_episode_length"] == 3 * 64 < settings["vllm_max_model_len"]


def test_lora_flags_get_a_notice_under_full_fine_tuning(dry_run):
    assert "--lora_rank has no effect" in dry_run("--tuner_type full --lora_rank 4")[1]


def test_a_servers_command_is_checked_by_a_dry_run(folder):
    words = ["rollout", "--model", folder.parent / "model", "--infer_backend", "vllm", "--vllm_tensor_parallel_size"]
    assert json.loads(streams([*words, 4, "--dry_run"])[0])["vllm_tensor_parallel_size"] == 4
    outcome = hybrid_grpo([*words, 3, "--dry_run"])
    assert (outcome.status, "--vllm_tensor_parallel_size 3" in outcome.output) == (2, True), outcome.output


@pytest.mark.parametrize(("flags", "is_idle"), [("", True), ("--use_vllm true --vllm_mode server", False)])
def test_async_generation_is_in_the_summary_with_a_notice_where_nothing_overlaps(dry_run, flags, is_idle):
    _, err = dry_run(f"--async_generate true {flags}")
    assert "one update ahead" in err and ("saves no time" in err) == is_idle

"""A resumed run is the run that was never interrupted."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from hybrid_grpo.checkpoint.folder import Manifest
from hybrid_grpo.checkpoint.resume import (
    Checkpoint,
    ResumePoint,
    check_nodes_agree,
    claim_folder,
    find_resume_point,
    kept_flags,
)
from hybrid_grpo.errors import CollectiveError, UserError
from hybrid_grpo.reporting.run_folder import RunFolder
from tests.support.command import hybrid_grpo, layout, read_lines, train, train_words
from tests.support.ranks import run_ranks
from tests.support.replay import assert_replays
from tests.support.tiny import write_tiny_model

AUTO = {"resume_from_checkpoint": "auto"}
# Adam's usual epsilon makes every update depend on both moments and on the step count.
ADAM = {"adam_epsilon": 1e-8, "learning_rate": 1e-3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True, num_key_value_heads=1)


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    return train(model, tmp_path_factory.mktemp("finished"), max_steps=2).parent


@pytest.fixture
def folder(finished, tmp_path):
    """Holds a two-step run."""
    return shutil.copytree(finished, tmp_path, dirs_exist_ok=True)


def tensors(checkpoint):
    paths = checkpoint.rglob("*.safetensors")
    return {f"{path.parent.name}/{name}": tensor for path in paths for name, tensor in load_file(path).items()}


def results(run):
    """The log without its clocks."""
    lines = read_lines(run / "logging.jsonl")
    return [
        {k: v for k, v in line.items() if not k.startswith(("time/", "memory/", "sync/", "rollout/idle", "eval_time"))}
        for line in lines
    ]


def refusal(model, folder, **flags):
    outcome = hybrid_grpo(train_words(model, folder, **flags))
    assert outcome.status == 2, outcome.output
    assert "Traceback" not in outcome.output
    return outcome.output


SAME_LAYOUT = {
    "full": ([2], layout(2, vllm_tp=1)),
    "lora-with-dropout": ([2], layout(2, tp=2, vllm_tp=2, tuner_type="lora", lora_dropout=0.2)),
    "mid-batch": ([1, 3], layout(1, num_iterations=2, epsilon=0.01)),
    "lora-mid-generation": ([1, 3], layout(1, tuner_type="lora", num_iterations=2, generation_batch_size=24)),
    "bf16-on-the-host": ([2], layout(2, torch_dtype="bfloat16", offload_optimizer=True, max_completion_length=3)),
    "bf16": ([2], layout(2, pp=2, torch_dtype="bfloat16", max_completion_length=3)),
    "resampling-and-chord": ([2], layout(1, dynamic_sample=True, reward_funcs="mostly_flat")),
}


@pytest.mark.parametrize("name", SAME_LAYOUT)
def test_a_resumed_run_equals_the_whole_one_bit_for_bit(model, tmp_path, name):
    stops, flags = SAME_LAYOUT[name]
    if "reward_funcs" in flags:
        (plugin := tmp_path / "plugin.py").write_text(
            "def mostly_flat(completion_ids): return [float(ids[0] % 7 == 0) for ids in completion_ids]"
        )
        rows = (json.dumps({"prompt": "Count", "response": str(number)}) + "\n" for number in range(5))
        (sft_examples := tmp_path / "sft.jsonl").write_text("".join(rows))
        flags = flags | {"external_plugins": plugin, "chord_sft_dataset": sft_examples}
    whole = train(model, tmp_path, **ADAM | flags, max_steps=4, output_dir=tmp_path / "whole").with_name("whole")
    for steps in [*stops, 4]:
        pieces = train(model, tmp_path, **ADAM | flags | AUTO, max_steps=steps)
    assert read_lines(pieces / "completions.jsonl") == read_lines(whole / "completions.jsonl")
    assert results(pieces) == results(whole)
    assert results(whole)[-1]["kl"] > 0
    torch.testing.assert_close(tensors(pieces / "checkpoint-4"), tensors(whole / "checkpoint-4"), atol=0, rtol=0)


@pytest.mark.parametrize("iterations", [1, 2])
@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_a_run_moves_from_tp2_to_pp2_to_dp2(model, tmp_path, tuner, iterations):
    flags = AUTO | {"tuner_type": tuner, "num_iterations": iterations, "epsilon": 0.02}
    layouts = {1: layout(2, tp=2, vllm_tp=2), 3: layout(2, pp=2, vllm_tp=1), 5: layout(2, offload_optimizer=True)}
    for steps, sizes in layouts.items():
        run = train(model, tmp_path, max_steps=steps, **flags | sizes)
    assert_replays(run)


def test_the_optimizers_state_survives_uneven_cuts_and_other_process_counts(model, tmp_path):
    flags = AUTO | {"global_batch_size": None, "per_device_train_batch_size": 2}
    for steps, sizes in enumerate([layout(6, pp=2), layout(4, tp=2), layout(3), layout(1)], start=1):
        run = train(model, tmp_path, max_steps=steps, **flags | sizes)
    assert json.loads((run / "args.json").read_text())["global_batch_size"] == 12  # as with the first six processes
    assert_replays(run)


def test_steps_after_the_checkpoint_are_logged_once_and_means_span_the_break(model, tmp_path):
    flags = {"max_steps": 6, "save_steps": 3, "logging_steps": 2, "eval_steps": 2, "split_dataset_ratio": 0.2}
    run = train(model, tmp_path, **flags)
    expected = results(run), read_lines(run / "completions.jsonl"), read_lines(run / "eval_completions.jsonl")
    shutil.rmtree(run / "checkpoint-6")
    with (run / "logging.jsonl").open("a") as log:
        log.write('{"step": 7, "los')
    train(model, tmp_path, **flags | AUTO)
    assert (results(run), read_lines(run / "completions.jsonl"), read_lines(run / "eval_completions.jsonl")) == expected


def test_a_finished_run_is_left_as_it_is(model, finished):
    before = {path: path.stat().st_mtime_ns for path in (finished / "run").rglob("*.json*")}
    outcome = hybrid_grpo(train_words(model, finished, max_steps=2, **AUTO))
    assert (outcome.status, "nothing is left to train" in outcome.output) == (0, True), outcome.output
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_a_branch_says_and_records_what_differs_and_can_be_requeued(model, finished, tmp_path):
    origin = finished / "run/checkpoint-1"
    (other := tmp_path / "other.jsonl").write_text('{"prompt": "Something else"}\n')
    flags = {"resume_from_checkpoint": origin, "learning_rate": 0.01, "dataset": other}
    outcome = hybrid_grpo(train_words(model, tmp_path, max_steps=3, **flags))
    assert outcome.status == 0, outcome.output
    assert "learning_rate: 0.1 -> 0.01" in outcome.output
    run = train(model, tmp_path, max_steps=4, **flags)
    first, second = read_lines(run / "resumes.jsonl")
    assert (first["checkpoint"], first["changes"].keys()) == (str(origin), {"learning_rate", "dataset", "max_steps"})
    assert (second["checkpoint"], second["changes"]) == (str(run / "checkpoint-3"), {"max_steps": {"from": 3, "to": 4}})
    assert [(line["step"], line["learning_rate"]) for line in results(run)] == [(2, 0.01), (3, 0.01), (4, 0.01)]
    assert {row["dataset"] for row in read_lines(run / "completions.jsonl")} == {str(other)}


def test_auto_takes_a_branch_that_has_yet_to_save_back_to_its_origin(model, finished, tmp_path):
    run = train(model, tmp_path, resume_from_checkpoint=finished / "run/checkpoint-2")
    expected = results(run)
    shutil.rmtree(run / "checkpoint-3")
    assert results(train(model, tmp_path, **AUTO)) == expected


def test_a_branch_with_no_step_left_is_refused(model, finished, tmp_path):
    origin = finished / "run/checkpoint-2"
    assert "Raise --max_steps" in refusal(model, tmp_path, resume_from_checkpoint=origin, max_steps=2)


def test_a_start_that_another_job_has_overtaken_leaves_the_folder_alone(folder):
    (run := folder / "run").joinpath("checkpoint-2").rename(folder / "later")
    start = find_resume_point("auto", RunFolder(run))
    (folder / "later").rename(run / "checkpoint-2")
    with pytest.raises(UserError, match="Another job saved"):
        claim_folder(RunFolder(run), start, {}, {})
    assert len(results(run)) == 2


def test_a_checkpoint_that_cannot_be_read_is_not_taken_for_damaged(folder):
    (path := folder / "run/checkpoint-2/model.safetensors").unlink()
    path.symlink_to(path)  # an error other than a missing file, even for root
    with pytest.raises(UserError, match=f"{path} can't be read"):
        find_resume_point("auto", RunFolder(folder / "run"))


def disagreement(world, folders, checkpoints, digests):
    checkpoint = Checkpoint.read(checkpoints[world.rank])
    record = replace(checkpoint.record, data={"rows": digests[world.rank]})
    try:
        check_nodes_agree(replace(world, local_size=1), RunFolder(folders[world.rank]), ResumePoint(checkpoint), record)
    except CollectiveError as error:
        return str(error)
    return "none"


@pytest.mark.parametrize(
    ("other", "step", "digest", "message"),
    [
        ("run", 2, "a", "none"),
        ("local", 2, "a", "Rank 1 has another --output_dir"),
        ("run", 1, "a", "Rank 1 found another checkpoint"),
        ("run", 2, "b", "Rank 1 read other rows"),
    ],
)
def test_nodes_that_see_different_files_are_refused(folder, other, step, digest, message):
    checkpoints = [folder / f"run/checkpoint-{each}" for each in (2, step)]
    found = run_ranks(2, disagreement, [folder / "run", folder / other], checkpoints, ["a", digest])
    assert [text[: len(message)] for text in found] == [message] * 2
    assert not any(folder.glob("run/.shared*"))


@pytest.mark.parametrize(
    ("change", "kept"),
    [({"host_bytes": 2**40 - 4096}, True), ({"host_bytes": 2**39}, False), ({"gpu_bytes": 1}, False)],
)
def test_the_plan_is_kept_on_other_nodes_of_the_same_kind(finished, change, kept):
    checkpoint = Checkpoint.read(finished / "run/checkpoint-2")
    record = replace(checkpoint.record, machines=checkpoint.record.machines | {"host_bytes": 2**40})
    flags = kept_flags(ResumePoint(replace(checkpoint, record=record)), record.asked, record.machines | change)
    assert ("micro_batch_tokens" in flags) == kept


def test_a_dataset_that_changed_under_its_name_is_noticed(model, tmp_path):
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "One", "solution": 1}\n')
    run = train(model, tmp_path, dataset=data, max_steps=1)
    data.write_text('{"prompt": "One", "solution": 2}\n')
    assert f"The rows of {data} have changed," in refusal(model, tmp_path, dataset=data, **AUTO)
    branch = train(model, tmp_path / "branch", dataset=data, resume_from_checkpoint=run / "checkpoint-1")
    assert f"rows of {data}" in read_lines(branch / "resumes.jsonl")[0]["changes"]


def test_a_requeue_keeps_what_the_planner_chose(model, tmp_path):
    flags = AUTO | {"micro_batch_tokens": None, "max_steps": 2}
    run = train(model, tmp_path, **flags)
    shutil.rmtree(run / "checkpoint-2")
    record = json.loads((path := run / "checkpoint-1/training_state/run.json").read_text())
    chosen = record["planned"]["micro_batch_tokens"]
    record["planned"]["micro_batch_tokens"] += 1  # as if another release had chosen it
    path.write_text(json.dumps(record) + "\n")
    Manifest.of(run / "checkpoint-1", 1, {}).write(run / "checkpoint-1")
    train(model, tmp_path, **flags)
    assert json.loads((run / "args.json").read_text())["micro_batch_tokens"] == chosen + 1


@pytest.mark.parametrize("file", ["model.safetensors", "training_state/exp_avg/model.safetensors", "hybrid_grpo.json"])
@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_a_missing_or_cut_file_is_named(model, folder, file, fault):
    path = folder / "run/checkpoint-2" / file
    path.unlink() if fault == "missing" else path.write_bytes(path.read_bytes()[:-9])
    assert str(path) in refusal(model, folder, resume_from_checkpoint=folder / "run/checkpoint-2")


def test_auto_warns_of_a_damaged_checkpoint_and_takes_the_older_one(model, folder):
    (folder / "run/checkpoint-2/training_state/run.json").unlink()
    outcome = hybrid_grpo(train_words(model, folder, **AUTO))
    assert outcome.status == 0, outcome.output
    assert "checkpoint-2/training_state/run.json is missing" in outcome.output
    assert (folder / "run/damaged-checkpoint-2/model.safetensors").exists()
    assert_replays(folder / "run")


def test_auto_never_starts_afresh_over_checkpoints_that_it_cannot_use(model, folder):
    for step in (1, 2):
        (folder / f"run/checkpoint-{step}/model.safetensors").unlink()
    assert "no checkpoint in" in refusal(model, folder, **AUTO)
    assert len(results(folder / "run")) == 2


def test_a_newer_format_is_refused_by_name(model, folder):
    (folder / "run/checkpoint-2/hybrid_grpo.json").write_text('{"format_version": 99}')
    assert "format version 99" in refusal(model, folder, **AUTO)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"resume_from_checkpoint": "run/checkpoint-1"}, "the run went on to checkpoint-2"),
        ({"resume_from_checkpoint": "run"}, "is a run's folder"),
        ({"resume_from_checkpoint": "nowhere"}, "is no folder"),
        ({"tuner_type": "lora"}, "was trained with --tuner_type full"),
        ({"resume_from_checkpoint": None}, "--resume_from_checkpoint auto"),
    ],
)
def test_a_resume_that_would_lose_or_misread_something_is_refused(model, folder, flags, message):
    if name := flags.get("resume_from_checkpoint"):
        flags = {"resume_from_checkpoint": folder / name}
    assert message in refusal(model, folder, **AUTO | flags)


def test_a_checkpoint_of_another_model_is_refused(folder):
    assert "doesn't fit --model" in refusal(write_tiny_model(folder / "other"), folder, **AUTO)


@pytest.mark.gpu
@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_a_cuda_run_resumes_with_and_without_the_hosts_optimizer(model, tmp_path, tuner):
    for steps, on_host in enumerate([False, True, False], start=1):
        run = train(model, tmp_path, tuner_type=tuner, max_steps=steps, offload_optimizer=on_host, **AUTO | layout(1))
    assert_replays(run)

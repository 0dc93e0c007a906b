"""One changed byte in a checkpoint is found, and so are other frozen weights than the checkpoint was trained with."""

import json
import shutil
from copy import deepcopy
from itertools import chain

import pytest
import torch
from safetensors.torch import load_file, save_file
from xxhash import xxh3_128_hexdigest

from hybrid_grpo.checkpoint import checksums
from hybrid_grpo.checkpoint.folder import MANIFEST, DamagedCheckpoint, Manifest
from hybrid_grpo.checkpoint.load import CheckpointLoader, read_files
from hybrid_grpo.checkpoint.resume import find_resume_point
from hybrid_grpo.checkpoint.write import TensorFiles
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError, collect_notices
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import sharded_layout, trainer_shard_specs
from hybrid_grpo.resharding.safetensors_io import CARRIED_FILE, WeightFiles, tensors_in
from tests.support.command import hybrid_grpo, read_lines, train, train_words
from tests.support.ranks import run_ranks
from tests.support.sharding import numbered_checkpoint, shard_by_hand
from tests.support.tiny import write_tiny_model

FLAGS = {"max_completion_length": 3, "global_batch_size": 8, "adam_epsilon": 1e-8, "learning_rate": 1e-3}
AUTO = {"resume_from_checkpoint": "auto"}
STATE = "training_state/exp_avg_sq/model.safetensors"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory):
    """Runs of four steps, by tuner."""
    flags = {"full": {"ranks": 2}, "lora": {"torch_dtype": "bfloat16"}}
    return {
        tuner: train(model, tmp_path_factory.mktemp(tuner), tuner_type=tuner, max_steps=4, **FLAGS | own)
        for tuner, own in flags.items()
    }


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset % path.stat().st_size)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


def complaints(checkpoint, table):
    """Returns what a resume says of the checkpoint, as errors and as notices."""
    with collect_notices() as notices:
        try:
            start = find_resume_point(str(checkpoint), RunFolder(checkpoint.with_name("branch")))
            CheckpointLoader.open(start, table).check(World.alone())
        except UserError as error:
            return str(error), notices
    return "", notices


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_one_changed_byte_in_any_file_is_found(model, runs, tmp_path, tuner):
    checkpoint = shutil.copytree(runs[tuner] / "checkpoint-4", tmp_path / "checkpoint-4")
    spec, args = ModelSource.open(str(model)).spec, json.loads((runs[tuner] / "args.json").read_text())
    table = Lora.on(spec, args["lora_rank"], args["lora_alpha"]) if tuner == "lora" else spec
    paths = [path for path in checkpoint.rglob("*") if path.is_file()]
    assert len(paths) >= 10
    for path in paths:
        size, name = path.stat().st_size, str(path.relative_to(checkpoint))
        is_loaded = name == MANIFEST or name.startswith("training_state") or name.endswith(".safetensors")
        for offset in range(size) if name == MANIFEST else (0, 7, 9, 40, size // 2, size - 1):
            flip(path, offset)
            error, notices = complaints(checkpoint, table)
            flip(path, offset)
            if is_loaded:
                assert str(path) in error, (offset, error)
            else:  # a config or a tokenizer, which the user may have edited
                assert (error, [str(path) in notice for notice in notices]) == ("", [True])
    assert complaints(checkpoint, table) == ("", [])


def test_the_checksums_are_those_of_the_whole_files(runs):
    checkpoint = runs["full"] / "checkpoint-4"
    files = [path for path in checkpoint.rglob("*") if path.is_file() and path.name != MANIFEST]
    expected = {str(path.relative_to(checkpoint)): xxh3_128_hexdigest(path.read_bytes()) for path in files}
    assert Manifest.read(checkpoint).checksums == expected


def write_and_read(world, model, folder):
    spec = ModelSource.open(str(model)).spec
    layouts = []
    for tp, pp in ((2, 1), (1, 1)):
        specs = trainer_shard_specs(spec, world.size, tp, pp)
        tensors = shard_by_hand(numbered_checkpoint(spec), spec, specs[world.rank])
        layouts.append(Weights(sharded_layout(spec, specs), world.rank, tensors))
    saved = TensorFiles.of_model(folder, layouts[0], file_bytes=50_000).write(world, bucket_bytes=10_000)
    targets = deepcopy(layouts)
    for target in targets:  # everything but the padding
        for shard in chain(*target.layout.on_rank(world.rank).shards.values()):
            target.tensors[shard.local_name][shard.locate(shard.box).index] = torch.nan
    read_files([*tensors_in(folder)], saved, targets, world, bucket_bytes=10_000)
    torch.testing.assert_close([each.tensors for each in targets], [each.tensors for each in layouts], atol=0, rtol=0)
    for path in saved:
        if world.is_main:
            flip(path, -1)
        world.barrier()
        with pytest.raises(DamagedCheckpoint, match=path.name):
            read_files([*tensors_in(folder)], saved, targets, world, bucket_bytes=10_000)
        if world.is_main:
            flip(path, -1)
    return len(saved)


def test_ranks_share_many_files_and_all_learn_of_a_damaged_one(model, tmp_path):
    assert min(run_ranks(2, write_and_read, model, tmp_path)) > 4


def resume(model, original, folder, ranks=1, **flags):
    flags = FLAGS | AUTO | {"dataset": original.with_name("prompts.jsonl"), "max_steps": 4} | flags
    return hybrid_grpo(train_words(model, folder, **flags), NPROC_PER_NODE=str(ranks))


@pytest.mark.parametrize("newest", [3, 4], ids=["unfinished", "finished"])
def test_auto_goes_back_to_the_last_sound_checkpoint_and_ends_as_the_unbroken_run(model, runs, tmp_path, newest):
    run = shutil.copytree(runs["full"], tmp_path / "run")
    if newest == 3:
        shutil.rmtree(run / "checkpoint-4")
    damaged = [run / f"checkpoint-{newest}" / STATE, run / f"checkpoint-{newest - 1}/model.safetensors"]
    for path in damaged:
        flip(path, -1001)
    outcome = resume(model, runs["full"], tmp_path, ranks=2)
    assert outcome.status == 0, outcome.output
    assert [outcome.output.count(f"{path} has changed since it was saved") for path in damaged] == [1, 1]
    assert f"Resuming after step {newest - 2}," in outcome.output
    assert {path.name for path in run.glob("damaged-*")} == {f"damaged-checkpoint-{newest - back}" for back in (0, 1)}
    assert [line["step"] for line in read_lines(run / "resumes.jsonl")] == [newest - 2]
    assert [line["step"] for line in read_lines(run / "logging.jsonl")] == [1, 2, 3, 4]
    for name in ("completions.jsonl", "checkpoint-4/model.safetensors", f"checkpoint-4/{STATE}"):
        assert (run / name).read_bytes() == (runs["full"] / name).read_bytes()


@pytest.mark.parametrize("is_named", [True, False])
def test_damage_is_refused_if_the_checkpoint_was_named_or_none_is_sound(model, runs, tmp_path, is_named):
    run = shutil.copytree(runs["full"], tmp_path / "run")
    for step in (4,) if is_named else (1, 2, 3, 4):
        flip(run / f"checkpoint-{step}" / STATE, -1)
    wanted = run / "checkpoint-4" if is_named else "auto"
    outcome = resume(model, runs["full"], tmp_path, max_steps=5, resume_from_checkpoint=wanted)
    assert (outcome.status, outcome.output.count("hybrid-grpo: error: ")) == (2, 1), outcome.output
    assert f"{STATE} has changed" in outcome.output.splitlines()[-1]
    assert (len(read_lines(run / "logging.jsonl")), list(run.glob("damaged-*"))) == (4, [])


def with_one_other_value(folder, copy, file="model.safetensors"):
    tensors = load_file(shutil.copytree(folder, copy, dirs_exist_ok=True) / file)
    values = tensors[sorted(tensors)[2]].view(-1)
    values[len(values) // 2] += 0.5
    save_file(tensors, copy / file, {"format": "pt"})
    return copy


def test_other_base_or_reference_weights_are_refused_and_a_moved_model_is_not(model, runs, tmp_path):
    other, moved = with_one_other_value(model, tmp_path / "other"), shutil.copytree(model, tmp_path / "moved")

    def branch(tuner, name, model, **flags):
        flags |= {"resume_from_checkpoint": runs[tuner] / "checkpoint-3", "output_dir": tmp_path / name}
        return resume(model, runs[tuner], tmp_path, tuner_type=tuner, **flags)

    refused = branch("lora", "a", other, beta=0)
    assert (refused.status, "has other weights than the adapter" in refused.output) == (2, True), refused.output
    assert branch("lora", "b", moved).status == 0
    assert branch("full", "c", model, ref_model=other).status == 0  # a branch may name another reference
    shutil.copytree(runs["full"], tmp_path / "run")
    for flags in ({"ref_model": other}, {"ref_adapters": runs["lora"] / "checkpoint-1"}):
        refused = resume(model, runs["full"], tmp_path, max_steps=5, **flags)
        assert (refused.status, "the KL reference, --" in refused.output) == (2, True), refused.output
    assert resume(other, runs["full"], tmp_path, max_steps=5, beta=0).status == 0  # its weights are not used


def test_a_reference_adapter_that_was_replaced_under_its_name_is_refused(model, runs, tmp_path):
    adapter = shutil.copytree(runs["lora"] / "checkpoint-1", tmp_path / "adapter")
    flags = {"tuner_type": "lora", "ref_adapters": adapter}
    assert resume(model, runs["lora"], tmp_path, max_steps=1, **flags).status == 0
    with_one_other_value(runs["lora"] / "checkpoint-1", adapter, "adapter_model.safetensors")
    refused = resume(model, runs["lora"], tmp_path, **flags)
    assert (refused.status, f"--ref_adapters {adapter}, has other weights" in refused.output) == (2, True)


def test_a_vision_tower_is_checked_for_damage_for_another_source_and_for_room(tmp_path):
    model = write_tiny_model(tmp_path / "model", "gemma3")
    run = train(model, tmp_path, max_steps=1, beta=0, **FLAGS)
    checkpoint, spec = run / "checkpoint-1", ModelSource.open(str(model)).spec
    for offset in (9, -1):
        flip(checkpoint / CARRIED_FILE, offset)
        assert f"{CARRIED_FILE} has changed" in complaints(checkpoint, spec)[0]
        flip(checkpoint / CARRIED_FILE, offset)

    tensors = load_file(shutil.copytree(model, other := tmp_path / "other") / "model.safetensors")
    tensors[next(iter(load_file(checkpoint / CARRIED_FILE)))] += 1
    save_file(tensors, other / "model.safetensors", {"format": "pt"})
    refused = resume(other, run, tmp_path, beta=0)
    assert (refused.status, "has other untrained weights" in refused.output) == (2, True), refused.output

    size = sum(tensor.nbytes for path in checkpoint.rglob("*.safetensors") for tensor in load_file(path).values())
    (plugin := tmp_path / "plugin.py").write_text(
        "import shutil, types\nfrom tests.support.rewards import checksum\n"
        f"shutil.disk_usage = lambda path: types.SimpleNamespace(total=2**40, free={size - 1})"
    )
    refused = resume(model, run, tmp_path, beta=0, max_steps=2, external_plugins=plugin)
    assert (refused.status, "checkpoint-2 was not saved" in refused.output) == (2, True), refused.output


def test_a_large_models_fingerprint_covers_both_ends_of_each_tensor_in_any_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "FINGERPRINT_VALUES", 64)  # two rows of the matrix at each end

    def fingerprint(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return checksums.fingerprint(WeightFiles.of({tensor.name: tensor for tensor in tensors_in(tmp_path)}))

    tensors = {"matrix": torch.randn(6, 8), "norm": torch.randn(8)}
    expected = fingerprint(tensors)
    assert fingerprint({name: tensor.bfloat16() for name, tensor in tensors.items()}) == expected
    changed = [tensors | {"matrix": tensors["matrix"].index_fill(0, torch.tensor(row), 9)} for row in range(6)]
    assert [fingerprint(each) != expected for each in changed] == [True, True, False, False, True, True]

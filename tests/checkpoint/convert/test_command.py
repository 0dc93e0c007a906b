import os
import resource
import signal

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.convert_memory import CONVERSIONS, compare
from hybrid_grpo.checkpoint.convert.conversion import atomic_folder
from hybrid_grpo.errors import UserError
from hybrid_grpo.resharding.safetensors_io import FileWriter
from tests.checkpoint.convert.folders import assert_same_bits, convert, tensors_of
from tests.support.command import hybrid_grpo, train
from tests.support.ranks import in_fresh_process
from tests.support.tiny import write_tiny_model


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "hf")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def convert_with_files_limited(source, target, to):
    """The kernel refuses a write part-way, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    convert(source, target, "--to", to)


def convert_until_a_signal(source, target, number):
    FileWriter.append = lambda *_: os.kill(os.getpid(), number)
    with pytest.raises(KeyboardInterrupt):
        convert(source, target)


def starts_cuda(source, folder):
    convert(convert(source, folder / "megatron", "--to", "megatron"), folder / "back")
    return torch.cuda.is_initialized()


def test_a_training_checkpoint_is_stripped_to_its_weights(tmp_path, model):
    run = train(model, tmp_path / "job", max_steps=1, use_vllm=False)
    with pytest.raises(UserError, match=r"run's folder.*checkpoint-1"):
        convert(run, tmp_path / "out")
    outcome = hybrid_grpo(["convert", run / "checkpoint-1", tmp_path / "out"])
    assert outcome.status == 0 and "convert: 100%" in outcome.output, outcome.output
    assert names_in(tmp_path / "out") == names_in(model)
    assert_same_bits(tensors_of(tmp_path / "out"), tensors_of(run / "checkpoint-1"))


def test_nothing_is_overwritten_but_an_empty_folder_will_do(tmp_path, model):
    for taken in (model, model / "config.json"):
        with pytest.raises(UserError, match="never overwrites"):
            convert(model, taken)
    (tmp_path / "empty").mkdir()
    assert names_in(convert(model, tmp_path / "empty")) == names_in(model)


def test_a_target_that_appears_meanwhile_is_kept(tmp_path, model):
    with pytest.raises(UserError, match="never overwrites"), atomic_folder(tmp_path / "out", 0) as draft:
        (draft / "slower").touch()
        convert(model, tmp_path / "out")
    assert names_in(tmp_path / "out") == names_in(model) and names_in(tmp_path) == ["hf", "out"]


def test_a_disk_that_is_too_small_is_found_before_writing(tmp_path):
    with pytest.raises(UserError, match=r"MiB are needed, and .* MiB are free"), atomic_folder(tmp_path / "out", 2**60):
        pytest.fail("it began to write")
    assert not names_in(tmp_path)


@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_a_disk_that_fills_gives_a_clear_error_and_leaves_nothing(tmp_path, model, to):
    with pytest.raises(AssertionError, match=r"UserError: Can't write .*out: .*Free some space"):
        in_fresh_process(convert_with_files_limited, model, tmp_path / "out", to)
    assert names_in(tmp_path) == ["hf"]


def test_sigterm_leaves_nothing(tmp_path, model):
    in_fresh_process(convert_until_a_signal, model, tmp_path / "out", signal.SIGTERM)
    assert names_in(tmp_path) == ["hf"]


def test_after_sigkill_there_is_no_target_and_the_next_try_works(tmp_path, model, capsys):
    with pytest.raises(AssertionError, match="status -9"):
        in_fresh_process(convert_until_a_signal, model, tmp_path / "out", signal.SIGKILL)
    assert not (tmp_path / "out").exists()
    assert_same_bits(tensors_of(convert(model, tmp_path / "out")), tensors_of(model))
    assert ".out.partial-" in capsys.readouterr().err


def overflow(model):
    tensors = tensors_of(model)
    tensors["model.norm.weight"][5] = -1e6
    save_file(tensors, model / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda model: os.truncate(model / "model.safetensors", 100_000), [], "hf/model.safetensors"),
        (lambda model: (model / "config.json").unlink(), [], "SRC: .* has no config.json"),
        (lambda model: model.rename(model.with_name("gone")), [], "SRC: .* is not a folder"),
        (lambda model: (model / "hybrid_grpo.json").write_text('{"format_version": 99}'), [], "version 99"),
        (overflow, ["--torch_dtype", "float16"], "model.norm.weight has values too large for float16"),
        (str, ["--merge_lora", "true"], "has no adapter_config.json"),
        (str, ["--model", "other"], "--model is for a Megatron checkpoint or a merge"),
        (str, ["--to", "gguf"], "--to can't be 'gguf'"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, model, change, flags, message):
    change(model)
    with pytest.raises(UserError, match=message):
        convert(model, tmp_path / "out", *flags)
    assert len(names_in(tmp_path)) == 1


def test_peak_memory_does_not_grow_with_the_model():
    small, large = in_fresh_process(compare, 512, 4000, 2)
    assert large["model_mib"] > 190
    for name in CONVERSIONS:  # holding the model would add 170 MiB; the allocator alone varies by tens
        assert large[name]["peak_mib"] < small[name]["peak_mib"] + 60, (small, large)


@pytest.mark.gpu
def test_it_leaves_a_visible_gpu_alone(tmp_path, model):
    assert not in_fresh_process(starts_cuda, model, tmp_path)

"""What FP8 changes in a run's flags, before any weights load."""

import json

import pytest

from hybrid_grpo.cli.train import COMMAND
from hybrid_grpo.errors import UserError, collect_notices
from hybrid_grpo.job.inputs import InMemory
from hybrid_grpo.job.training import check
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.planning.hardware import GIB, Cluster
from hybrid_grpo.planning.resolve import resolve_flags
from tests.support.tiny import write_tiny_model

GPU, CPU = Cluster(1, 1, 80 * GIB), Cluster(1, 1)
MODE = "--rollout_importance_sampling_mode"


@pytest.fixture(scope="module")
def resolve(tmp_path_factory):
    source = ModelSource.open(str(write_tiny_model(tmp_path_factory.mktemp("model"))))

    def run(words, cluster=GPU):
        asked = COMMAND.parse(f"--model m --dataset d --reward_funcs format {words}".split()).settings
        with collect_notices() as notices:
            return resolve_flags(asked, source.quantized(asked.model.quant_method).spec, 4096, cluster), notices

    return run


@pytest.mark.parametrize(
    ("words", "cluster", "mode"),
    [
        ("--quant_method fp8 --quant_bits 8 --use_vllm true", GPU, "token_truncate"),
        (f"--quant_method fp8 --use_vllm true {MODE} none", GPU, None),
        (f"--quant_method fp8 --use_vllm true {MODE} sequence_mask", GPU, "sequence_mask"),
        (f"--quant_method fp8 --use_vllm true {MODE} sequence_product_mask", GPU, "sequence_product_mask"),
        ("--quant_method fp8 --use_vllm true --async_generate true", GPU, None),
        ("--quant_method fp8 --use_vllm false", GPU, None),
        ("--quant_method fp8 --use_vllm true", CPU, None),
        ("--use_vllm true", GPU, None),
    ],
)
def test_importance_sampling_is_the_default_only_where_vllm_rounds_activations(resolve, words, cluster, mode):
    if "--use_vllm true" in words:
        pytest.importorskip("vllm")
    settings, notices = resolve(words, cluster)
    assert settings.loss.rollout_importance_sampling_mode == mode
    assert any("round the activations" in notice for notice in notices) == (mode == "token_truncate")
    assert any("near 0 for long" in notice for notice in notices) == (mode == "sequence_product_mask")


def test_a_runs_args_keep_importance_sampling_off(tmp_path):
    pytest.importorskip("vllm")

    def job(*words):
        return check(COMMAND.parse([*map(str, words)]).settings, 1, 1, InMemory(), dry_run=True)

    (tmp_path / "rows.jsonl").write_text('{"prompt": "Row"}\n')
    files = "--model", write_tiny_model(tmp_path / "model"), "--dataset", tmp_path / "rows.jsonl"
    flags = f"--reward_funcs format --max_completion_length 4 --gpus 1 --quant_method fp8 --use_vllm true {MODE} none"
    (tmp_path / "args.json").write_text(json.dumps(job(*files, *flags.split()).record.args))
    assert job("--config", tmp_path / "args.json").settings.loss.rollout_importance_sampling_mode is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--tuner_type full", "need --tuner_type lora. To train all weights, leave out --quant_method"),
        ("--transformer_impl transformer_engine", "Pass --transformer_impl local"),
        ("--torch_dtype float32 --use_vllm true", "Pass --torch_dtype bfloat16"),
        ("--gpu A100 --use_vllm true", "the A100 has 8.0.*Pass --use_vllm false, or leave out --quant_method"),
        ("--quant_bits 4", "--quant_bits 4 is not supported.*--quant_method fp8"),
    ],
)
def test_what_cannot_work_is_refused(resolve, words, message):
    if "--use_vllm true" in words:
        pytest.importorskip("vllm")
    with pytest.raises(UserError, match=message):
        resolve(f"--quant_method fp8 {words}")

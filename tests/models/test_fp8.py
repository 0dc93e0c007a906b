"""An FP8 model's spec, its files, and what is refused before any weights load."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.models.spec import local_dtypes, parameter_count
from hybrid_grpo.planning.layouts import check_sampler_layout, tensor_parallel_sizes
from hybrid_grpo.resharding.initial_weights import reference_source
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import ShardSpec, checkpoint_shapes, sharded_layout
from hybrid_grpo.resharding.safetensors_io import WeightFiles
from tests.support.fp8 import FP8, PROJECTION, QUANTIZATION, SIZES, round_rows, write_fp8_model
from tests.support.tiny import tiny_config, write_tiny_model


def open_config(folder, quantization=QUANTIZATION, family="qwen3", **changes):
    config = tiny_config(family, **SIZES | changes)
    config.quantization_config = quantization
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config.to_dict()))
    return ModelSource.open(str(folder))


def test_the_spec_lists_a_checkpoints_tensors_and_counts_no_scale_as_a_parameter(tmp_path):
    spec = ModelSource.open(str(write_fp8_model(tmp_path, "qwen3_moe"))).spec
    stored = load_file(tmp_path / "model.safetensors")
    assert checkpoint_shapes(spec) == {name: tensor.shape for name, tensor in stored.items()}
    assert {each.name for each in spec.tensors if each.dtype == FP8} == set(filter(PROJECTION.search, stored))
    assert parameter_count(spec) == parameter_count(spec.unquantized)

    save_file({name: tensor.bfloat16() for name, tensor in stored.items()}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"describes torch.float8_e4m3fn weights, but .* is torch.bfloat16"):
        WeightFiles.open(tmp_path, spec)


@pytest.mark.parametrize(
    ("quantization", "changes", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, {}, "quant_method = 'gptq'"),
        ({"quant_method": "fp8"}, {}, "weight_block_size = None"),
        (QUANTIZATION | {"activation_scheme": "static"}, {}, "activation_scheme = 'static'"),
        (QUANTIZATION | {"scale_fmt": "ue8m0"}, {}, "scale_fmt = 'ue8m0'"),
        (QUANTIZATION | {"modules_to_not_convert": ["model.layers.1.mlp.up_proj"]}, {}, "leaves model.layers.1.mlp"),
        (QUANTIZATION, {"intermediate_size": 192}, "don't divide model.layers.0.mlp.gate_proj"),
    ],
)
def test_other_formats_are_refused(tmp_path, quantization, changes, message):
    with pytest.raises(UserError, match=f"{message}.*--quant_method fp8"):
        open_config(tmp_path, quantization, **changes)


def test_no_rank_gets_a_part_of_a_block(tmp_path):
    listed = QUANTIZATION | {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]}
    assert tensor_parallel_sizes(open_config(tmp_path, listed, intermediate_size=512).spec) == [1, 2, 4]  # 2 KV heads
    spec = open_config(tmp_path, intermediate_size=384).spec
    assert tensor_parallel_sizes(spec) == [1] and tensor_parallel_sizes(spec.unquantized) == [1, 2, 4]
    with pytest.raises(UserError, match=r"FP8 blocks of 128 x 128.*--quant_method fp8"):
        check_sampler_layout(spec, 2, 2)


def test_a_reference_is_stored_like_the_models_files(tmp_path):
    plain, in_fp8 = open_config(tmp_path / "plain", None), open_config(tmp_path / "fp8")
    assert reference_source(plain.name, plain.quantized("fp8")).spec.quantization is None
    with pytest.raises(UserError, match=r"Only one of --model and --ref_model .* is an FP8 checkpoint"):
        reference_source(plain.name, in_fp8)


def test_a_rank_gets_its_slice_of_the_whole_rows_quantisation(tmp_path):
    spec = ModelSource.open(str(write_tiny_model(tmp_path))).quantized("fp8").spec
    stored, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.down_proj.weight"
    stored[name][3] = 0
    save_file({key: tensor.bfloat16() for key, tensor in stored.items()}, tmp_path / "model.safetensors")
    layout, dtypes = sharded_layout(spec, [ShardSpec(1, 2, range(3))]), local_dtypes(spec, torch.bfloat16)
    held = {key: torch.zeros(shape, dtype=dtypes[key]) for key, shape in layout.local_shapes[0].items()}
    WeightFiles.open(tmp_path, spec).load_into(Weights(layout, 0, held), World.alone(), bucket_bytes=4096)
    expected = round_rows(stored[name].bfloat16().float()).nan_to_num()  # a row of zeros stays so
    assert torch.equal(held[name].float() * held[f"{name}_scale_inv"], expected.chunk(2, dim=1)[1])

"""Transformer Engine and apex, as far as a machine that can run neither can check them."""

import ast
import inspect
import os
import re
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
from megatron.core.transformer.identity_op import IdentityOp

from hybrid_grpo.models.config import describe
from hybrid_grpo.parallel.extensions import PACKAGES
from hybrid_grpo.parallel.megatron_names import FUSED_NORMS, unfused
from hybrid_grpo.parallel.model import layers
from hybrid_grpo.parallel.model import layers as linears
from hybrid_grpo.parallel.model.builders import LAYER_SPECS, BuildContext, build_layer
from tests.support.command import hybrid_grpo, train_words
from tests.support.tiny import tiny_config, write_tiny_model

TE = {"transformer_impl": "transformer_engine"}


def test_the_table_of_fused_norms_is_megatrons_own():
    local, engine = (spec().submodules for spec in LAYER_SPECS.values())
    modules = {tensor.megatron_name.rpartition(".")[0] for tensor in describe(tiny_config()).layers[0].tensors(128)}
    assert local.sharded_state_dict_keys_map == FUSED_NORMS
    for own, fused in local.sharded_state_dict_keys_map.items():
        assert unfused(f"{fused}weight") == f"{own}weight" and own.rstrip(".") in modules
        assert getattr(engine, own.rstrip(".")) is IdentityOp
    for name in engine.sharded_state_dict_keys_map.values():
        assert unfused(name).rpartition(".")[0] in modules


@pytest.mark.parametrize("experts", [False, True])
def test_the_engines_spec_keeps_our_attention_and_only_the_norms_that_it_cannot_fuse(experts):
    spec = describe(tiny_config("qwen3_moe" if experts else "qwen3"))
    layer = build_layer(spec.layers[0], BuildContext("transformer_engine", tp=1, ep=1)).submodules
    attention = layer.self_attention.submodules
    assert layer.self_attention.module is layers.StackedSelfAttention
    assert attention.core_attention.func is layers.PackedCoreAttention and attention.q_layernorm is layers.RMSNorm
    assert attention.linear_qkv is linears.TELayerNormColumnParallelLinear
    assert attention.linear_proj is linears.TERowParallelLinear
    if not experts:  # the fused SwiGLU, between the engine's linears
        mlp = layer.mlp.keywords["submodules"]
        assert layer.mlp.func == layers.GatedMLP.as_mlp_submodule
        assert (mlp.linear_fc1, mlp.linear_fc2) == (attention.linear_qkv, attention.linear_proj)
    assert layer.input_layernorm is IdentityOp
    assert layer.pre_mlp_layernorm is (layers.RMSNorm if experts else IdentityOp)


def test_the_modules_that_are_probed_and_the_switch_for_apex_are_those_that_megatron_uses():
    from megatron.core import optimizer, tensor_parallel

    source = "".join(map(inspect.getsource, (optimizer, optimizer.clip_grads, tensor_parallel.layers)))
    for package in PACKAGES.values():
        for module in package.modules:
            assert re.search(rf"^ +(from|import) {module}\b", source, re.MULTILINE), module
    assert f"from apex.{PACKAGES['apex'].own_folder} import" in source
    for kind in (linears.ColumnParallelLinear, linears.RowParallelLinear):
        assert f"=self.{linears.FUSION_SWITCHES[kind]}" in inspect.getsource(kind)


@pytest.mark.parametrize(
    ("file", "name", "wrapper", "attributes"),
    [
        ("linear", "Linear", linears.TERowParallelLinear, ["weight"]),
        (
            "layernorm_linear",
            "LayerNormLinear",
            linears.TELayerNormColumnParallelLinear,
            ["weight", "layer_norm_weight", "eps"],
        ),
    ],
    ids=["linear", "with a norm"],
)
def test_the_engines_source_has_what_is_read_and_set_here(file, name, wrapper, attributes):
    """It is read and not imported, so an unpacked wheel on PYTHONPATH will do."""
    if (spec := PathFinder.find_spec("transformer_engine")) is None:
        pytest.skip("needs Transformer Engine's source")
    folder = Path(spec.origin).with_name(PACKAGES["transformer_engine"].own_folder)
    tree = ast.parse((folder / f"module/{file}.py").read_text())
    (layer,) = (node for node in tree.body if getattr(node, "name", None) == name)
    methods = {node.name: ast.unparse(node) for node in layer.body if isinstance(node, ast.FunctionDef)}
    for attribute in attributes:
        assert f"self.{attribute} = " in methods["__init__"] or f"'{attribute}'" in methods["__init__"], attribute
    # Read at each pass, so that it can be set on a layer that is built.
    assert f"self.{linears.FUSION_SWITCHES[wrapper]}" in methods["forward"]


@pytest.mark.parametrize("flags", [{}, {"dry_run": True}])
def test_asking_for_the_engine_where_it_cannot_run_says_why_and_what_to_do(tmp_path, flags):
    outcome = hybrid_grpo(train_words(write_tiny_model(tmp_path / "model"), tmp_path, **TE, **flags))
    assert outcome.status == 2 and not (tmp_path / "run").exists()
    assert re.search("not installed.*pip install|needs a GPU", outcome.output), outcome.output
    assert "--transformer_impl local" in outcome.output


def test_a_dry_run_for_other_gpus_only_notes_that_the_engine_is_not_here(tmp_path):
    outcome = hybrid_grpo(train_words(write_tiny_model(tmp_path / "model"), tmp_path, **TE, dry_run=True, gpus=2))
    assert outcome.status == 0 and "hybrid-grpo doctor" in outcome.output, outcome.output


def test_another_package_called_apex_is_recognised_and_never_imported(tmp_path):
    """The one that `pip install apex` gives is a web toolkit, whose import raises more than ImportError."""
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex/__init__.py").write_text("raise TypeError('Class advice impossible in Python3')")
    script = """
import hybrid_grpo.parallel, megatron.core.optimizer as optimizer
from hybrid_grpo.parallel.extensions import extension
print(extension("apex").state, optimizer.USING_PYTORCH_OPTIMIZER)

import sys
from importlib.util import find_spec
from megatron.core.transformer import TransformerConfig
TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
slow = ["fla", "flashinfer", "tilelang", "wandb"]
assert not set(slow) & set(sys.modules), "Megatron has imported a slow package that nothing needs"
assert find_spec("fla") and find_spec("wandb"), "these are hidden from other code too"
"""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])}
    result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert result.stdout == "is an unrelated package of the same name, and is ignored True\n", result.stderr
    assert result.returncode == 0, result.stderr

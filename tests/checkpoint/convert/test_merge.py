import json
import re
from importlib.util import find_spec

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file

from hybrid_grpo.checkpoint.convert import source
from hybrid_grpo.errors import UserError
from tests.checkpoint.convert.folders import TOKENS, assert_same_bits, convert, logits_of, tensors_of
from tests.support.command import train
from tests.support.ranks import in_fresh_process
from tests.support.replay import load
from tests.support.tiny import write_tiny_model

MERGE = ("--merge_lora", "true")


def write_adapter(folder, model, size=0.05, **options):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    adapted = get_peft_model(load(model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, size)
    adapted.save_pretrained(folder)
    return folder


def peft_logits(model, adapter):
    return logits_of(PeftModel.from_pretrained(load(model), adapter))


def logprobs_from_vllm(folder):
    from vllm import LLM, SamplingParams

    engine = LLM(
        str(folder), dtype="float32", enforce_eager=True, max_model_len=64, block_size=16, kv_cache_memory_bytes=2**22
    )
    [output] = engine.generate({"prompt_token_ids": TOKENS[0].tolist()}, SamplingParams(max_tokens=1, logprobs=10))
    return {token: entry.logprob for token, entry in output.outputs[0].logprobs[0].items()}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen2", {"target_modules": ["k_proj", "down_proj"], "use_rslora": True}),
        ("qwen3", {"target_modules": r".*\.(q|o)_proj"}),
    ],
)
def test_a_merged_model_gives_the_logits_of_peft(tmp_path, monkeypatch, family, options):
    monkeypatch.setattr(source, "BUCKET_BYTES", 7_000)
    model = write_tiny_model(tmp_path / "hf", family, tie_word_embeddings=family == "qwen2")
    adapter = write_adapter(tmp_path / "adapter", model, **options)
    expected = peft_logits(model, adapter)
    assert (expected - logits_of(load(model))).abs().max() > 0.1
    merged = convert(adapter, tmp_path / "merged", *MERGE)
    torch.testing.assert_close(logits_of(load(merged)), expected, atol=1e-4, rtol=0)
    assert {path.name for path in merged.iterdir()} == {path.name for path in model.iterdir()}
    there = convert(adapter, tmp_path / "megatron", *MERGE, "--to", "megatron")
    torch.testing.assert_close(tensors_of(convert(there, tmp_path / "back")), tensors_of(merged))


def test_the_adapter_of_a_training_run_merges(tmp_path):
    model = write_tiny_model(tmp_path / "hf")
    adapter = train(model, tmp_path / "job", max_steps=1, tuner_type="lora", use_vllm=False) / "checkpoint-1"
    expected = peft_logits(model, adapter)
    assert (expected - logits_of(load(model))).abs().max() > 0.01
    merged = convert(adapter, tmp_path / "merged", *MERGE)
    torch.testing.assert_close(logits_of(load(merged)), expected, atol=1e-4, rtol=0)
    assert {path.name for path in merged.iterdir()} == {path.name for path in model.iterdir()}


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_plain_vllm_loads_a_merged_model(tmp_path):
    model = write_tiny_model(tmp_path / "hf")
    adapter = write_adapter(tmp_path / "adapter", model)
    found = in_fresh_process(logprobs_from_vllm, convert(adapter, tmp_path / "merged", *MERGE))
    expected = peft_logits(model, adapter)[0, -1].log_softmax(-1)
    torch.testing.assert_close(torch.tensor(list(found.values())), expected[list(found)], atol=1e-3, rtol=0)


def test_the_sum_is_rounded_once_and_the_loss_is_reported(tmp_path, capsys):
    model = convert(write_tiny_model(tmp_path / "wide"), tmp_path / "hf", "--torch_dtype", "bfloat16")
    adapter = write_adapter(tmp_path / "adapter", model, size=1e-3)
    exact = PeftModel.from_pretrained(load(model), adapter).merge_and_unload().state_dict()
    base, merged = tensors_of(model), tensors_of(convert(adapter, tmp_path / "merged", *MERGE))
    assert_same_bits(merged, {name: tensor.bfloat16() for name, tensor in exact.items()})

    names = [name for name in base if name.endswith("proj.weight")]
    before, after, wanted = (torch.cat([w[name].double().flatten() for name in names]) for w in (base, merged, exact))
    expected = [float((after - wanted).norm() / (wanted - before).norm()), float((after == before).double().mean())]
    report = capsys.readouterr().out
    assert [float(figure) / 100 for figure in re.findall(r"([\d.]+)%", report)] == pytest.approx(expected, abs=1e-3)
    assert min(expected) > 0.1 and "--torch_dtype float32" in report

    wide = convert(adapter, tmp_path / "float32", *MERGE, "--torch_dtype", "float32")
    torch.testing.assert_close(tensors_of(wide), dict(exact), atol=1e-7, rtol=0)
    assert "by 0.00%" in capsys.readouterr().out


def test_a_base_that_has_moved_is_given_by_flag_and_the_adapters_tokenizer_wins(tmp_path):
    model = write_tiny_model(tmp_path / "hf")
    adapter = write_adapter(tmp_path / "adapter", model)
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "new"}')
    moved = model.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"adapter_config.json \(--model replaces it\): .*hf is not a folder"):
        convert(adapter, tmp_path / "merged", *MERGE)
    merged = convert(adapter, tmp_path / "merged", *MERGE, "--model", moved)
    assert json.loads((merged / "tokenizer_config.json").read_text()) == {"chat_template": "new"}
    assert not (merged / "chat_template.jinja").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"revision": "v2"}, "revision v2"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.* is unknown"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_a_merge_would_get_wrong_is_refused_by_name(tmp_path, options, message):
    adapter = write_adapter(tmp_path / "adapter", write_tiny_model(tmp_path / "hf"), **options)
    with pytest.raises(UserError, match=message):
        convert(adapter, tmp_path / "merged", *MERGE)


def test_an_adapter_that_diverged_is_refused(tmp_path):
    adapter = write_adapter(tmp_path / "adapter", write_tiny_model(tmp_path / "hf"))
    factors = tensors_of(adapter)
    factors["base_model.model.model.layers.2.mlp.up_proj.lora_A.weight"][1, 1] = torch.nan
    save_file(factors, adapter / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"NaN .*layers.2.mlp.up_proj"):
        convert(adapter, tmp_path / "merged", *MERGE)


def test_without_a_merge_an_adapter_is_stripped_and_stays_an_adapter(tmp_path):
    model = write_tiny_model(tmp_path / "hf")
    adapter = write_adapter(tmp_path / "adapter", model)
    (adapter / "training_state").mkdir()
    with pytest.raises(UserError, match="--to megatron needs --merge_lora true"):
        convert(adapter, tmp_path / "stripped", "--to", "megatron")
    stripped = convert(adapter, tmp_path / "stripped")
    assert sorted(path.name for path in stripped.iterdir()) == ["adapter_config.json", "adapter_model.safetensors"]
    assert_same_bits(peft_logits(model, stripped), peft_logits(model, adapter))

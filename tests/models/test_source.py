import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from hybrid_grpo.errors import UserError
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes
from tests.support.tiny import FAMILIES, STOP_IDS, VOCAB, tiny_config, tiny_tokenizer, write_tiny_model


def open_config(folder, family="llama", **changes):
    values = tiny_config(family).to_dict() | changes
    (folder / "config.json").write_text(json.dumps(values))
    return ModelSource.open(str(folder))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tied", [False, True])
def test_a_familys_table_lists_the_parameters_of_transformers(tmp_path, family, tied):
    source = open_config(tmp_path, family, tie_word_embeddings=tied)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(source.config)
    assert checkpoint_shapes(source.spec) == {name: p.shape for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "not supported. Use a model of one of these types: .*llama, .*qwen2, qwen3"),
        ("llama", {"attention_bias": True}, "attention_bias = True"),
        ("llama", {"mlp_bias": True}, "mlp_bias = True"),
        ("qwen3", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("qwen2", {"architectures": ["Qwen2ForSequenceClassification"]}, "generates no text"),
        ("qwen2", {"quantization_config": {"quant_method": "awq"}}, "quantised"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": None},
            "sliding",
        ),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE of type 'dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_size": "wide"}, "transformers rejects"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tmp_path, family, changes, message):
    with pytest.raises(UserError, match=message):
        open_config(tmp_path, family, **changes)


def test_a_sliding_window_that_is_not_in_use_is_accepted(tmp_path):
    source = open_config(tmp_path, "qwen2", sliding_window=8, use_sliding_window=False, layer_types=None)
    assert len(source.spec.layers) == 3


def test_a_missing_folder_config_or_tokenizer_is_named(tmp_path):
    with pytest.raises(UserError, match="nowhere is not a folder"):
        ModelSource.open(str(tmp_path / "nowhere"))
    with pytest.raises(UserError, match=r"has no config\.json"):
        ModelSource.open(str(tmp_path))
    with pytest.raises(UserError, match="has no tokenizer"):
        open_config(tmp_path).load_tokenizer()


def test_every_stop_id_of_the_generation_config_and_the_tokenizer_counts(tmp_path):
    source = ModelSource.open(str(write_tiny_model(tmp_path)))
    assert source.stop_ids(tiny_tokenizer()) == tuple(sorted(STOP_IDS))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert source.stop_ids(tiny_tokenizer()) == (7, VOCAB - 1)


def test_a_folder_that_also_has_mistrals_own_tokenizer_gives_the_hugging_face_one(tmp_path):
    model = write_tiny_model(tmp_path / "model", "mistral")
    (model / "tekken.json").write_text("{}")
    assert ModelSource.open(str(model)).load_tokenizer().chat_template


def test_a_bidirectional_model_is_refused(tmp_path):
    tiny_config("llama", is_causal=False).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="has is_causal = False"):
        ModelSource.open(str(tmp_path))

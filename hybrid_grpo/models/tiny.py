"""Writes chat models with random weights, with no download, for `doctor`, the benchmarks and the tests.

The tiny models have irregular sizes, and every weight, bias and norm is random, so that a misplaced slice changes the
output.
"""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from hybrid_grpo.errors import UserError
from hybrid_grpo.models.blocks import EMBEDDING
from hybrid_grpo.models.config import SINGLE_FILE, describe, read_config
from hybrid_grpo.models.lora import LANGUAGE_MODEL
from hybrid_grpo.models.mlps import ROUTER_BIAS
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.records import derive_seed
from hybrid_grpo.resharding.file_format import FileFormat
from hybrid_grpo.resharding.layout import Shape
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes
from hybrid_grpo.resharding.safetensors_io import FileWriter, finish_model, model_files

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn['role'] + '\\n' + turn['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
VOCAB = 256 + len(SPECIAL_TOKENS)
# Many stop ids make a random model's completions end at different lengths.
STOP_IDS = [VOCAB - 1, *range(3, 256, 16)]
SLOW_DECAY = -3.0  # as A_log, which makes a lost recurrent state show

# What each family's tiny model has besides the common values. Windows are shorter than a prompt and than a completion.
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
_QWEN3_5 = {
    "head_dim": 32,  # not hidden / heads
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 777.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
_GEMMA3 = {
    "head_dim": 32,
    "query_pre_attn_scalar": 48,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 77.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 777.0},
    },
}
FAMILY_VALUES: dict[str, dict[str, Any]] = {
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"head_dim": 32, "num_experts": 6, "norm_topk_prob": True, **_EXPERTS},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": {"num_experts": 6, "shared_expert_intermediate_size": 40, **_EXPERTS, **_QWEN3_5},
    "gemma3": _GEMMA3,
    "mistral": {"sliding_window": 6},
    "smollm3": {"no_rope_layers": [1, 0, 1]},
    "phi3": {"sliding_window": 9, "original_max_position_embeddings": 512},
    "glm4_moe": {
        **{"head_dim": 32, "attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 1},
        **{"n_routed_experts": 6, "routed_scaling_factor": 1.5, **_EXPERTS},
    },
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_QWEN_TOWER = {"depth": 1, "num_heads": 2, "num_position_embeddings": 16, "out_hidden_size": 128, **_TOWER}
# These are vision-language models. With `_text` after its name, a family's model has no tower.
TOWERS = {
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64, **_TOWER},
}

# For `write_random_weights`.
DTYPE = torch.bfloat16
FILE_BYTES = 2**29
MAX_THREADS = 8  # each writes a file
CHUNK_VALUES = 2**24  # generated at a time, in float32


def tiny_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Return a chat tokenizer with one token per byte."""
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=TEMPLATE
    )


def tiny_config(family: str = "qwen2", **changes: Any) -> transformers.PreTrainedConfig:
    """Return the config of a tiny model of the family. `changes` are config.json values."""
    values: dict[str, Any] = {
        "vocab_size": VOCAB,
        "hidden_size": 128,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 777.0},
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "pad_token_id": VOCAB - 1,  # the template uses it too
        "eos_token_id": VOCAB - 1,
    }
    values |= deepcopy(FAMILY_VALUES.get(family.removesuffix("_text"), {})) | changes
    if family in TOWERS:
        values = {
            "text_config": values,
            "vision_config": TOWERS[family],
            "tie_word_embeddings": values["tie_word_embeddings"],
        }
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if family in TOWERS else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return transformers.AutoConfig.for_model(family, **{"architectures": [classes[family]]} | values)


def write_tiny_model(folder: Path, family: str = "qwen2", seed: int = 0, **changes: Any) -> Path:
    """Write a tiny model and its tokenizer to `folder`, and return the folder.

    `changes` are config.json values. The generation config asks for greedy decoding, which the trainer must ignore.
    """
    generator = torch.Generator().manual_seed(seed)
    auto = transformers.AutoModelForImageTextToText if family in TOWERS else transformers.AutoModelForCausalLM
    model = auto.from_config(tiny_config(family, **changes))
    for name, parameter in model.named_parameters():
        # A norm's weight starts at 1, or at 0 if the norm adds 1.
        mean = parameter.data.mean().item() if "norm" in name else SLOW_DECAY if "A_log" in name else 0.0
        parameter.data.normal_(mean, 0.5 if "conv1d" in name else 0.1, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith(ROUTER_BIAS):
            buffer.normal_(20.0, 0.1, generator=generator)  # bfloat16 would round away these differences
    model.generation_config = transformers.GenerationConfig(eos_token_id=STOP_IDS, do_sample=True, top_k=1)
    model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe")  # which is published with stacks
    if family.startswith("qwen3_5"):
        extra = {"mtp.fc.weight": torch.randn(4, 8, generator=generator)}
        save_file(load_file(folder / SINGLE_FILE) | extra, folder / SINGLE_FILE, {"format": "pt"})
    tiny_tokenizer().save_pretrained(folder)
    return folder


def write_description(folder: Path, config: Mapping[str, Any]) -> ModelSpec:
    """Write all of a model but its weights: `config` as config.json, and a tokenizer with one token per byte."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_IDS}))
    tiny_tokenizer().save_pretrained(folder)
    spec = describe(read_config(folder))
    if spec.vocab < VOCAB:
        raise UserError(f"--model has {spec.vocab} embeddings. The trial run needs a model with {VOCAB}.")
    return spec


def write_random_weights(folder: Path, spec: ModelSpec) -> None:
    """Write random weights for a model of any size. The values don't depend on the number of threads."""

    def write(file: str) -> None:
        writer = FileWriter(folder / file, files[file], dict.fromkeys(files[file], DTYPE), places)
        for name, shape in files[file].items():
            writer.append(name, _random_tensor(name, shape, spec))

    shapes = checkpoint_shapes(spec)
    places = FileFormat(LANGUAGE_MODEL if spec.is_multimodal else "model.").places(spec)
    constants = {tensor.name: _random_tensor(tensor.name, tensor.shape, spec).float() for tensor in spec.constants}
    files = model_files(shapes, DTYPE, FILE_BYTES, places, alone=not constants)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_THREADS)) as pool:
        list(pool.map(write, files))
    finish_model(folder, files, dict.fromkeys(shapes, DTYPE), places, constants)


def _random_tensor(name: str, shape: Shape, spec: ModelSpec) -> torch.Tensor:
    """Return a tensor scaled so that activations and logits are of order 1, and tolerances hold at any width."""
    if len(shape) == 1:
        adds_one = spec.final_norm.zero_centered and "linear_attn" not in name
        mean, std = SLOW_DECAY if "A_log" in name else float("norm" in name and not adds_one), 0.1
    else:
        mean, std = 0.0, 1.0 if name == EMBEDDING and not spec.tied else shape[1] ** -0.5
    generator, tensor = torch.Generator().manual_seed(derive_seed(0, name)), torch.empty(shape, dtype=DTYPE)
    for part in tensor.view(-1).split(CHUNK_VALUES):
        part.copy_(torch.empty(len(part)).normal_(mean, std, generator=generator))
    return tensor

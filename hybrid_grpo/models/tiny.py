"""Writes chat models with random weights, with no download, for `doctor`, the benchmarks and the tests.

The tiny models have irregular sizes, and every weight, bias and norm is random, so that a misplaced slice changes the
output.
"""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hybrid_grpo.errors import UserError
from hybrid_grpo.models.blocks import EMBEDDING
from hybrid_grpo.models.config import describe, read_config
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.records import derive_seed
from hybrid_grpo.resharding.layout import Shape
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes
from hybrid_grpo.resharding.safetensors_io import FileWriter, model_files, write_index

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn['role'] + '\\n' + turn['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
VOCAB = 256 + len(SPECIAL_TOKENS)
# Many stop ids make a random model's completions end at different lengths.
STOP_IDS = [VOCAB - 1, *range(3, 256, 16)]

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
        "architectures": [f"{family.title().replace('_', '')}ForCausalLM"],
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
    if family.startswith("qwen3"):
        values["head_dim"] = 32  # not hidden / heads
    if family == "qwen3_moe":
        values |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "norm_topk_prob": True}
    return transformers.AutoConfig.for_model(family, **values | changes)


def write_tiny_model(folder: Path, family: str = "qwen2", seed: int = 0, **changes: Any) -> Path:
    """Write a tiny model and its tokenizer to `folder`, and return the folder.

    `changes` are config.json values. The generation config asks for greedy decoding, which the trainer must ignore.
    """
    generator = torch.Generator().manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.1, generator=generator)
    model.generation_config = transformers.GenerationConfig(eos_token_id=STOP_IDS, do_sample=True, top_k=1)
    model.save_pretrained(folder)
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
        writer = FileWriter(folder / file, files[file], dict.fromkeys(files[file], DTYPE))
        for name, shape in files[file].items():
            writer.append(name, _random_tensor(name, shape, spec.tied))

    shapes = checkpoint_shapes(spec)
    files = model_files(shapes, DTYPE, FILE_BYTES)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_THREADS)) as pool:
        list(pool.map(write, files))
    write_index(folder, files, dict.fromkeys(shapes, DTYPE))


def _random_tensor(name: str, shape: Shape, tied: bool) -> torch.Tensor:
    """Return a tensor scaled so that activations and logits are of order 1, and tolerances hold at any width."""
    if len(shape) == 1:
        mean, std = float("norm" in name), 0.1
    else:
        mean, std = 0.0, 1.0 if name == EMBEDDING and not tied else shape[1] ** -0.5
    generator, tensor = torch.Generator().manual_seed(derive_seed(0, name)), torch.empty(shape, dtype=DTYPE)
    for part in tensor.view(-1).split(CHUNK_VALUES):
        part.copy_(torch.empty(len(part)).normal_(mean, std, generator=generator))
    return tensor

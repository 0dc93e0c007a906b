"""Small random chat models, made with no download.

Sizes are awkward and every weight, bias and norm is random, so that a misplaced slice changes the output.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn['role'] + '\\n' + turn['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
VOCAB = 256 + len(SPECIAL_TOKENS)
# Many stop ids make a random model's completions end at different lengths.
STOP_IDS = [VOCAB - 1, *range(3, 256, 16)]


def tiny_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """One token per byte."""
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=TEMPLATE
    )


def tiny_config(family: str = "qwen2", **changes: Any) -> transformers.PreTrainedConfig:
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
    """`changes` are config.json values. The generation config asks for greedy decoding, which must be ignored."""
    generator = torch.Generator().manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.1, generator=generator)
    model.generation_config = transformers.GenerationConfig(eos_token_id=STOP_IDS, do_sample=True, top_k=1)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder

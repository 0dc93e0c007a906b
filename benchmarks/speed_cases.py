"""What the speed benchmark trains: models, prompts of exact lengths, and the arguments that both trainers get."""

import json
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, Qwen2Config

GENERATIONS = 8
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {  # with random weights, two KV heads and a tied head
    "Qwen2.5-1.5B's shape": dict(zip(SIZES, (151936, 1536, 8960, 28, 12), strict=True)),
    "a small shape": dict(zip(SIZES, (8192, 256, 768, 4, 4), strict=True)),
    "a tiny shape": dict(zip(SIZES, (512, 64, 96, 2, 4), strict=True)),
}
SENTENCE = " A train leaves the station at noon and runs at sixty miles an hour. How far has it gone by three?"


@dataclass(frozen=True)
class Case:
    model: str  # a key of SHAPES, or a hub id
    prompt_tokens: int
    completion_tokens: int
    groups: int = 1  # in a step
    on_gpu: bool = False
    targets: dict[str, float] = field(default_factory=dict)  # the least that each figure may be

    def __str__(self) -> str:
        return f"{self.model}, {self.groups} x {GENERATIONS} x ({self.prompt_tokens} + {self.completion_tokens})"

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.on_gpu else "float32"


LEANER = {"memory_ratio": 1.0}
CASES = {
    "256+16": Case(SMOL, 256, 16, targets={"step_ratio": 4.0} | LEANER),
    "32+16": Case(SMOL, 32, 16, targets={"step_ratio": 1.6} | LEANER),
    "32+128": Case(SMOL, 32, 128, targets={"step_ratio": 1.15} | LEANER),
    "scaling": Case("a small shape", 64, 64, groups=2),
    "512+512": Case("Qwen2.5-1.5B's shape", 512, 512, groups=8, on_gpu=True, targets={"train_ratio": 2, "mfu": 0.45}),
    "tiny": Case("a tiny shape", 12, 5, groups=2),
}


def varied(completions: list[str], **_: Any) -> list[float]:
    """No completion has its group's mean reward, so none is skipped."""
    return [float(index % GENERATIONS) for index in range(len(completions))]


def shared_arguments(case: Case, folder: Path, steps: int) -> dict[str, Any]:
    """For either GRPOConfig. All else is TRL's default, which ours follows."""
    return {
        "output_dir": str(folder),
        "max_steps": steps,
        "num_generations": GENERATIONS,
        "per_device_train_batch_size": GENERATIONS,
        "gradient_accumulation_steps": case.groups,
        "max_completion_length": case.completion_tokens,
        "beta": 0.04,
        "gradient_checkpointing": False,
        "model_init_kwargs": {"dtype": case.dtype},
        "bf16": case.on_gpu,
        "use_cpu": not case.on_gpu,
        "use_vllm": False,
        "save_strategy": "no",
        "report_to": "none",
    }


def prompt_rows(case: Case, model: Path, steps: int) -> list[dict[str, str]]:
    tokenizer, length = AutoTokenizer.from_pretrained(model), case.prompt_tokens
    texts = (tokenizer.decode(tokenizer.encode(f"{row}.{SENTENCE * length}")[:length]) for row in count())
    rows = [{"prompt": next(texts)} for _ in range(case.groups * steps)]
    assert {len(tokenizer.encode(row["prompt"])) for row in rows} == {length}
    return rows


def write_model(case: Case, folder: Path) -> None:
    """With no stop token, so that every completion has the full length."""
    folder.mkdir()
    if case.model in SHAPES:
        torch.manual_seed(0)
        config = Qwen2Config(**SHAPES[case.model], num_key_value_heads=2, tie_word_embeddings=True)
        with torch.device("cuda" if case.on_gpu else "cpu"):
            AutoModelForCausalLM.from_config(config, dtype=getattr(torch, case.dtype)).save_pretrained(folder)
        tokenizer = _letters()
    else:
        from hybrid_grpo.models.source import ModelSource  # not at the top: another commit's side imports this file

        source = ModelSource.open(case.model)
        source.fetch_weights()
        for name in ("config.json", "model.safetensors"):
            (folder / name).symlink_to(source.folder / name)
        tokenizer = AutoTokenizer.from_pretrained(case.model)
    tokenizer.eos_token = tokenizer.chat_template = None  # the template's end of a turn would be a stop token too
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": None}))


def _letters() -> PreTrainedTokenizerFast:
    """One token per byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<|endoftext|>")


def training_flops(case: Case, model: Path, computed_tokens: float) -> float:
    """Of a step's reference, forward and backward passes, which cost 1, 1 and 2 forward passes."""
    config = json.loads((model / "config.json").read_text())
    vocab, hidden, intermediate, layers, heads = (config[name] for name in SIZES)
    matrices = hidden * (2 * hidden + 2 * hidden // heads * config["num_key_value_heads"] + 3 * intermediate)
    prompt, completion = case.prompt_tokens, case.completion_tokens
    pairs = case.groups * (prompt**2 / 2 + GENERATIONS * completion * (prompt + completion / 2))  # of query and key
    head = case.groups * GENERATIONS * completion * vocab * hidden
    return 4 * 2 * (layers * (computed_tokens * matrices + 2 * pairs * hidden) + head)

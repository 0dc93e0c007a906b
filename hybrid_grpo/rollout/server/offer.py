"""What a server can do for a trainer, and the refusal of one that needs something else."""

from dataclasses import dataclass
from typing import Any

from hybrid_grpo.rollout.server.protocol import PROTOCOL, Hello
from hybrid_grpo.runtime.errors import UserError

PLACES = {"cpu": "the CPU", "cuda": "GPUs"}


@dataclass(frozen=True)
class Offer:
    model: str
    config: dict[str, Any]
    dtype: str
    device: str
    max_model_len: int
    lora_rank: int
    workers: int
    router_replay: bool = False

    def check(self, hello: Hello) -> None:
        """Each message follows "The sampling server at ..."."""
        if hello.protocol != PROTOCOL:
            raise UserError("runs another version of hybrid-grpo. Install the same one on both sides.")
        # A key that one side lacks comes from another version of transformers. Another family shows in model_type.
        differences = [
            f"{key} is {value!r} there and {hello.config[key]!r} here"
            for key, value in self.config.items()
            if hello.config.get(key, value) != value
        ]
        if differences:
            raise UserError(
                f"runs {self.model}, whose config.json is not this model's: {'; '.join(differences[:3])}. Give both "
                "the same --model."
            )
        if hello.device != self.device:
            raise UserError(f"runs on {PLACES[self.device]}, and this trainer doesn't. Run both on GPUs, or neither.")
        if hello.dtype != self.dtype:
            raise UserError(f"holds {self.dtype} weights. Start it with --torch_dtype {hello.dtype}, as the trainer.")
        if hello.max_model_len > self.max_model_len:
            raise UserError(
                f"takes sequences of up to {self.max_model_len} tokens, and this run needs {hello.max_model_len}. "
                f"Start it with --vllm_max_model_len {hello.max_model_len}, or lower --max_completion_length."
            )
        if hello.router_replay != self.router_replay:
            raise UserError(f"has --router_replay {str(self.router_replay).lower()}. Give both sides the same value.")
        if hello.adapter and hello.adapter.rank > self.lora_rank:
            raise UserError(
                f"has room for adapters of rank {self.lora_rank} at most. Start it with --vllm_max_lora_rank "
                f"{hello.adapter.rank}, or lower --lora_rank."
            )

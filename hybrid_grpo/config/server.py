"""A sampling server, and how a trainer finds it."""

import os
from typing import Literal

from pydantic import Field, SecretStr

from hybrid_grpo.config.compatibility import CompatibilitySettings
from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.runtime.errors import UserError

LOOPBACK = "127.0.0.1"
USUAL_PORT = 8000
KEY_VARIABLE = "VLLM_API_KEY"


class ServerSettings(SettingsGroup):
    """Finding the server (--vllm_mode server; its key is taken from VLLM_API_KEY)"""

    vllm_server_host: str = Field(LOOPBACK, min_length=1, description="where `hybrid-grpo rollout` runs")
    vllm_server_port: int = Field(USUAL_PORT, ge=1, le=65535, description="its --port")
    vllm_server_timeout: float = Field(900.0, gt=0, description="seconds to wait for it to come up")
    vllm_server_step_timeout: float = Field(
        40.0, gt=0, description="seconds that one step of its engine may take before it counts as hung"
    )


class RolloutSettings(SettingsGroup):
    """Server"""

    model: str = Field(min_length=1, description="a Hugging Face model id, or a folder")
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="the trainer's; left out: bfloat16 on a GPU, float32 on a CPU"
    )
    host: str = Field(LOOPBACK, min_length=1, description="the address to listen on; any but loopback needs a key")
    port: int = Field(USUAL_PORT, ge=0, le=65535, description="0 takes a free one")
    api_key: SecretStr | None = Field(
        None, exclude=True, description=f"guards every route but /health; left out: {KEY_VARIABLE}, which `ps` hides"
    )
    vllm_max_lora_rank: int = Field(128, ge=0, description="the highest --lora_rank that it has room for; 0 for none")
    dry_run: bool = Field(False, description="check the model and its split, print the settings as JSON, and stop")
    sampler: SamplerSettings
    compatibility: CompatibilitySettings


def api_key(given: SecretStr | None = None) -> str | None:
    """A trainer has no flag for it, since trackers record the command line."""
    key = os.environ.get(KEY_VARIABLE, "") if given is None else given.get_secret_value()
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise UserError(f"The key in {KEY_VARIABLE} or --api_key may hold only ASCII letters, digits and punctuation.")
    return key or None

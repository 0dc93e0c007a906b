"""The settings of `hybrid-grpo doctor`."""

from typing import Literal

from pydantic import Field

from hybrid_grpo.config.group import SettingsGroup


class DoctorSettings(SettingsGroup):
    """Checks"""

    output_dir: str = Field(".", min_length=1, description="a folder on the disk that runs will write to")
    torch_dtype: Literal["float32", "bfloat16"] = Field(
        "float32", description="of the tiny run; bfloat16 uses a real run's kernels, and is compared more loosely"
    )
    vllm_enforce_eager: bool = Field(True, description="false also tries vLLM's compilation and CUDA graphs")
    check_timeout: float = Field(300.0, gt=0, le=86400, description="seconds after which a check counts as hung")

"""The settings of `hybrid-grpo doctor`."""

from typing import Literal

from pydantic import AliasChoices, Field

from hybrid_grpo.config.config_file import OtherSettings
from hybrid_grpo.config.group import SettingsGroup

CHECK_SECONDS = 300.0
LONG_CHECK_SECONDS = 1200.0  # for a check that compiles a model, or writes or reads gigabytes of weights


class DoctorSettings(SettingsGroup):
    """Checks"""

    output_dir: str = Field(".", min_length=1, description="a folder on the disk that runs will write to")
    model: str | None = Field(
        None,
        min_length=1,
        description="try this model's shape, and the layout that --config gives or plans; left out: a tiny Qwen2",
    )
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="float32 is compared more tightly; left out: bfloat16, or float32 with --model on a CPU"
    )
    tuner_type: Literal["lora", "full"] | None = Field(
        None,
        validation_alias=AliasChoices("tuner_type", "train_type"),
        description="which weights the trial run trains; left out: lora, or full for the tiny model in float32",
    )
    vllm_enforce_eager: bool = Field(False, description="skip vLLM's compilation and CUDA graphs")
    check_timeout: float | None = Field(
        None,
        gt=0,
        le=86400,
        description=f"seconds after which a check counts as hung; left out: {CHECK_SECONDS:g}, and "
        f"{LONG_CHECK_SECONDS:g} for each check of the trial run",
    )
    recipe: OtherSettings = Field(default_factory=OtherSettings)

"""ms-swift's flags that have another meaning here."""

from typing import Literal

from pydantic import Field

from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.runtime.errors import UserError


class CompatibilitySettings(SettingsGroup):
    """Taken from ms-swift"""

    use_hf: bool = Field(True, description="models and datasets come from Hugging Face or a path, even if false")
    infer_backend: Literal["vllm", "transformers", "pt"] | None = Field(
        None, description="another way to set --use_vllm; pt is transformers"
    )
    dataloader_num_workers: int | None = Field(
        None, ge=0, description="not needed: prompts are tokenized once, at start-up"
    )

    def use_vllm(self, given: bool | None) -> bool | None:
        """--use_vllm, or what --infer_backend says of it."""
        if self.infer_backend is None:
            return given
        if given not in (None, wanted := self.infer_backend == "vllm"):
            raise UserError(f"--infer_backend {self.infer_backend} contradicts --use_vllm. Give one of the two.")
        return wanted

    @property
    def notices(self) -> list[str]:
        notices = []
        if not self.use_hf:
            notices.append("--use_hf false has no effect: ModelScope is not read, only Hugging Face and paths.")
        if self.dataloader_num_workers:
            notices.append("--dataloader_num_workers has no effect: the prompts are tokenized once, at start-up.")
        return notices

"""The built-in `format`: reasoning in <think> tags, then the answer in <answer> tags, and nothing else."""

import re
from collections.abc import Sequence

from hybrid_grpo.rewards.reward import Batch
from hybrid_grpo.runtime.records import Prompt

_FORMAT = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)
# A reasoning model's template opens the block itself, and closes it too when thinking is off.
_WRITTEN_BY_TEMPLATE = re.compile(r"<think>\s*(?:</think>\s*)?\Z")


class Format:
    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        return []  # it reads no column

    def __call__(self, batch: Batch) -> list[float]:
        return [float(bool(_FORMAT.fullmatch(_opening(prompt) + completion.text))) for prompt, completion in batch]


def _opening(prompt: Prompt) -> str:
    match = _WRITTEN_BY_TEMPLATE.search(prompt.text)
    return match[0] if match else ""

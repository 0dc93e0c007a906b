"""One step's batch, and its form in a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from hybrid_grpo.runtime.records import Metrics, Prompt, Sample

_PROMPT, _SAMPLE = TypeAdapter(Prompt), TypeAdapter(Sample)


@dataclass(frozen=True)
class Batch:
    samples: tuple[Sample, ...]
    metrics: Metrics

    @property
    def steps(self) -> tuple[int, ...]:
        return self.samples[0].steps

    def to_json(self) -> dict[str, Any]:
        """Each prompt once, without its row: that may hold anything, and the rewards are done with it."""
        prompts = {str(sample.group): replace(sample.prompt, messages=(), columns={}) for sample in self.samples}
        return {
            "prompts": {group: _PROMPT.dump_python(prompt, mode="json") for group, prompt in prompts.items()},
            "samples": [_SAMPLE.dump_python(sample, mode="json", exclude={"prompt"}) for sample in self.samples],
            "metrics": self.metrics,
        }

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Batch":
        prompts = {int(group): _PROMPT.validate_python(prompt) for group, prompt in values["prompts"].items()}
        samples = (_SAMPLE.validate_python(each | {"prompt": prompts[each["group"]]}) for each in values["samples"])
        return cls(tuple(samples), values["metrics"])

"""What a check is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from hybrid_grpo.config.doctor import CHECK_SECONDS, DoctorSettings
from hybrid_grpo.runtime.world import World


@dataclass(frozen=True)
class Finding:
    text: str
    verdict: Literal["ok", "note", "skipped", "FAILED"] = "ok"
    fix: str = ""  # of a failure; left empty, its check's
    blocks: bool = True  # a failure skips the checks that need this one

    @classmethod
    def of_errors(cls, subject: str, errors: Mapping[str, float], limits: Mapping[str, float]) -> "Finding":
        over = [name for name, error in errors.items() if not error <= limits[name]]  # NaN too
        notes = {name: f" (over {limits[name]:g})" for name in over}
        figures = ", ".join(f"{name} {error:.0e}{notes.get(name, '')}" for name, error in errors.items())
        return cls(f"{subject}: {figures}", "FAILED" if over else "ok")


@dataclass
class Visit:
    settings: DoctorSettings
    folder: Path  # the same on every rank; the disk's check makes it
    join: Callable[[], World]

    @cached_property
    def world(self) -> World:
        """The ranks meet when they first need to, so that the checks before that work even if they can't."""
        return self.join()


@dataclass(frozen=True)
class Check:
    function: str  # module:name, in this package. Every rank calls it with its Visit, and it yields findings
    fix: str
    needs: tuple[str, ...] = ()  # the checks that must have passed
    ends_process: bool = False  # vLLM's shutdown takes the process groups with it
    seconds: float = CHECK_SECONDS  # its time limit, unless --check_timeout is given

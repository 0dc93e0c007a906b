"""`hybrid-grpo doctor`: check this machine and its packages, and say what is wrong."""

from collections.abc import Sequence

from hybrid_grpo.cli.launch import parse_on_every_rank
from hybrid_grpo.config.commands import DoctorSettings
from hybrid_grpo.config.flags import Command

COMMAND = Command("doctor", DoctorSettings, "[--config RECIPE] [flags]")


def run(words: Sequence[str]) -> None:
    settings = parse_on_every_rank(COMMAND, words)

    from hybrid_grpo.doctor.run import run_checks

    if not run_checks(settings):
        raise SystemExit(1)

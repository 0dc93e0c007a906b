"""`hybrid-grpo convert`: convert a checkpoint to another format, or merge a LoRA adapter."""

import signal
from collections.abc import Sequence

from hybrid_grpo.config.commands import ConvertSettings
from hybrid_grpo.config.flags import Command
from hybrid_grpo.errors import printable

COMMAND = Command("convert", ConvertSettings, "SRC DST [flags]", positionals=("src", "dst"))


def run(words: Sequence[str]) -> None:
    settings = COMMAND.parse(words)
    from hybrid_grpo.checkpoint.convert.conversion import convert

    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial output is removed
    try:
        print(printable("\n".join(convert(settings))))
    finally:
        signal.signal(signal.SIGTERM, earlier)

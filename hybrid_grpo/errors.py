"""The errors that end a command, and how they are shown."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches

USER_ERROR_STATUS = 2
STOPPED_STATUS = 75  # EX_TEMPFAIL: unfinished, and worth running again


class UserError(Exception):
    """A mistake in a command or its files. The message names the cause and the fix, and is shown with no traceback."""


class CollectiveError(UserError):
    """A UserError that every rank raises, so that only one need show it."""


class RankFailure(Exception):
    """The first rank that failed, with its traceback or its cause of death."""


class Stopped(Exception):
    """Raised by every rank when a run ends early on request. The message is one line: where it stopped and saved."""


def show_error(error: UserError | RankFailure | Stopped) -> int:
    """Print it, and return the exit status."""
    print(f"hybrid-grpo: {'' if isinstance(error, Stopped) else 'error: '}{error}", file=sys.stderr)
    return exit_status(error)


def exit_status(error: UserError | RankFailure | Stopped) -> int:
    if isinstance(error, Stopped):
        return STOPPED_STATUS
    return USER_ERROR_STATUS if isinstance(error, UserError) else 1


def first_line(error: Exception) -> str:
    """A library's error, short enough to quote in a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def remote_code_fix(error: Exception) -> str | None:
    """What to do, if transformers refused to run the code that comes with a model."""
    refused = "trust_remote_code" in str(error)
    return "Read that code, and if you trust it, pass --trust_remote_code true." if refused else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty if none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""

"""What a command tells the user: the errors that end it, and the notices that don't."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches

USER_ERROR_STATUS = 2
STOPPED_STATUS = 75  # EX_TEMPFAIL: unfinished, and worth running again

_notices: ContextVar[list[str] | None] = ContextVar("notices", default=None)


class UserError(Exception):
    """A mistake in a command or its files. The message names the cause and the fix, and is shown with no traceback."""


class CollectiveError(UserError):
    """A UserError that every rank raises, so only one rank has to show it."""


class RankFailure(Exception):
    """The first rank that failed, with its traceback or its cause of death."""


class Stopped(Exception):
    """Raised by every rank when a run ends early on request. The message is one line: where it stopped and saved."""


def show_error(error: UserError | RankFailure | Stopped) -> int:
    """Print the error, and return the exit status."""
    print(f"hybrid-grpo: {'' if isinstance(error, Stopped) else 'error: '}{error}", file=sys.stderr)
    return exit_status(error)


def exit_status(error: UserError | RankFailure | Stopped) -> int:
    if isinstance(error, Stopped):
        return STOPPED_STATUS
    return USER_ERROR_STATUS if isinstance(error, UserError) else 1


def notify(text: str) -> None:
    """Tell the user about something that doesn't stop the command, such as dropped rows.

    Inside `collect_notices`, the text is added to its list, once. Otherwise it goes to stderr now.
    """
    notices = _notices.get()
    if notices is None:
        print(f"notice   {text}", file=sys.stderr)
    elif text not in notices:
        notices.append(text)


def notify_no_effect(flags: Iterable[str], reason: str) -> None:
    """Tell the user that each of these flags has no effect. `reason` ends the sentence, as in "with --beta 0"."""
    for flag in flags:
        notify(f"--{flag} has no effect {reason}.")


@contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Yield a list that receives this thread's notices, for the caller to show or discard. The innermost block wins."""
    notices: list[str] = []
    token = _notices.set(notices)
    try:
        yield notices
    finally:
        _notices.reset(token)


def first_line(error: Exception) -> str:
    """Return the first line of a library's error, to quote in a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def remote_code_fix(error: Exception) -> str | None:
    """Return advice if transformers refused to run a model's custom code, else None."""
    refused = "trust_remote_code" in str(error)
    return "Read that code, and if you trust it, pass --trust_remote_code true." if refused else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the closest choice. Empty if none is close."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""

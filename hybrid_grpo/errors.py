"""What a command tells the user: the errors that end it, and the notices that don't."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches

USER_ERROR_STATUS = 2
STOPPED_STATUS = 75  # EX_TEMPFAIL: unfinished, and worth running again

# Characters that a terminal would act on: controls other than tab and newline, and changes of writing direction.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_notices: ContextVar[list[str] | None] = ContextVar("notices", default=None)


class UserError(Exception):
    """A mistake in a command or its files. The message names the cause and the fix, and is shown with no traceback."""

    def __str__(self) -> str:
        return printable(super().__str__())  # in a user's script, Python itself prints the message


class CollectiveError(UserError):
    """A UserError that every rank raises, so only one rank has to show it."""


class NetworkError(UserError):
    """The hub or a tracker didn't answer at start-up. The same command may work later, so it exits with 75."""


class CollectiveNetworkError(CollectiveError, NetworkError):
    """A NetworkError that every rank raises."""


class RankFailure(Exception):
    """The first rank that failed, with its traceback or its cause of death."""


class Stopped(Exception):
    """Raised by every rank when a run ends early on request. The message is one line: where it stopped and saved."""


def printable(text: str) -> str:
    """Return the text with its control characters written out, as in \\x1b, so that a terminal only displays them."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def show(text: str) -> None:
    """Print a line to stderr. Use this and not `print`, since most lines quote a file, a flag or an exception."""
    with ignoring_broken_pipe():
        print(printable(text), file=sys.stderr)


@contextmanager
def ignoring_broken_pipe() -> Iterator[None]:
    """Discard stderr from now on if the block finds its reader gone. Ctrl-C ends `| tee` before the run has saved."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # or the flush at exit would fail too


def show_error(error: UserError | RankFailure | Stopped) -> int:
    """Print the error, and return the exit status."""
    show(f"hybrid-grpo: {'' if isinstance(error, Stopped) else 'error: '}{error}")
    return exit_status(error)


def exit_status(error: UserError | RankFailure | Stopped) -> int:
    if isinstance(error, Stopped) or _is_from_network(error):
        return STOPPED_STATUS
    return USER_ERROR_STATUS if isinstance(error, UserError) else 1


def as_collective(error: UserError) -> CollectiveError:
    """Return an error with the same message and exit status, which can be pickled and raised on every rank."""
    return (CollectiveNetworkError if _is_from_network(error) else CollectiveError)(str(error))


def _is_from_network(error: BaseException | None) -> bool:
    """Return whether the error is a NetworkError, or a UserError that only rewords one."""
    return isinstance(error, NetworkError) or (isinstance(error, UserError) and _is_from_network(error.__cause__))


def hub_error(message: str, cause: BaseException) -> UserError:
    """Return the error to raise for a failed request to the hub: a NetworkError if trying again later may help."""
    return NetworkError(message) if may_pass(cause) else UserError(message)


def may_pass(error: BaseException | None) -> bool:
    """Return whether a library's error comes from a lost connection, a timeout, a rate limit or a server's fault."""
    if error is None:
        return False
    # By name: the hub's client uses httpx or httpx2, depending on its version, and `datasets` only quotes the name.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if "OfflineModeIsEnabled" in repr(error) or "UnsupportedProtocol" in kinds:  # HF_HUB_OFFLINE; a wrong HF_ENDPOINT
        return False
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return status in (408, 429) or status >= 500
    lost = kinds & {"TransportError", "ConnectionError", "TimeoutError"}
    return bool(lost) or may_pass(error.__cause__ or error.__context__)


def notify(text: str) -> None:
    """Tell the user about something that doesn't stop the command, such as dropped rows.

    Inside `collect_notices`, the text is added to its list, once. Otherwise it goes to stderr now.
    """
    notices = _notices.get()
    if notices is None:
        show(f"notice   {text}")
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
    """Return a sentence, with a leading space, that suggests the closest choice. Empty but for a near miss."""
    by_name = {choice.lstrip("-"): choice for choice in choices}  # dashes would make any two short flags alike
    word = word.lstrip("-")
    same_start = [name for name in by_name if name.startswith(word) or word.startswith(name)]
    nearest = get_close_matches(word, by_name, n=1, cutoff=0.75) or get_close_matches(word, same_start, n=1)
    return f" Did you mean {by_name[nearest[0]]}?" if nearest else ""

"""The error that a user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches

USER_ERROR_STATUS = 2


class UserError(Exception):
    """A mistake in a command or its files. The message names the cause and the fix, and is shown with no traceback."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty if none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""

"""How a scheduler's failure is described."""

import traceback
from itertools import dropwhile

from hybrid_grpo.rollout.episodes.replies import Misuse
from hybrid_grpo.runtime.errors import UserError

_OURS = ("hybrid_grpo.", "asyncio", "concurrent.")


def explained(name: str, where: str, error: BaseException) -> UserError:
    if isinstance(error, Misuse | UserError):
        return UserError(f"{where}: the scheduler {name} {'failed: ' * isinstance(error, UserError)}{error}")
    frames = list(traceback.walk_tb(error.__traceback__))
    # From the plugin's code on, if it has any.
    own = list(dropwhile(lambda each: each[0].f_globals.get("__name__", "").startswith(_OURS), frames)) or frames
    lines = traceback.StackSummary.extract(iter(own)).format() + traceback.format_exception_only(error)
    return UserError(f"The scheduler {name} raised an exception on {where}:\n{''.join(lines).rstrip()}")

"""Work that a node's first rank does for the others."""

import pickle
import sys
from collections.abc import Callable

from hybrid_grpo.runtime.shared_file import UNPICKLABLE, SharedFile
from hybrid_grpo.runtime.world import World


def once_per_node[T](world: World, make: Callable[[], T]) -> T:
    """All ranks call this together, and all raise a UserError that `make` does."""
    first, note = world.rank - world.rank % world.local_size, None
    with world.waiting_for_ever(), world.agreeing():
        if world.rank == first:
            value = make()
            if world.local_size > 1:
                file = SharedFile()
                note = _note(value, file)
    note = world.gather(note)[first]
    with world.agreeing():  # the file lives until all have read it
        if world.rank != first:
            value = _received(world, note, make)
    return value


def _note(value: object, file: SharedFile) -> bytes | str:
    """Where the node's ranks find the value, or why they can't. It is small, since it goes to every node."""
    try:
        data = pickle.dumps(value)
    except UNPICKLABLE as error:  # a script's own objects
        return str(error)
    return pickle.dumps((file, file.append(data), len(data)))


def _received[T](world: World, note: bytes | str | None, make: Callable[[], T]) -> T:
    if isinstance(note, bytes):
        try:
            file, offset, size = pickle.loads(note)
            return pickle.loads(file.read(offset, size))
        except (OSError, ImportError) as error:  # ranks in containers of their own; a tokenizer's remote code
            note = str(error)
    if world.rank % world.local_size == 1:
        print(f"Rank {world.rank} can't share its node's data ({note}), so it reads its own.", file=sys.stderr)
    return make()

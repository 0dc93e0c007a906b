"""Makes the imports of torch, transformers, Megatron and vLLM faster."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector in this block, and afterwards exempt all existing objects from collection.

    The imports make millions of long-lived objects. Each full collection would walk them all, during the imports, as
    vLLM starts, and at exit.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if collecting:
            gc.enable()

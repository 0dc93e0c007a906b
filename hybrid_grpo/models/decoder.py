"""For callers that don't build a ModelSpec yet."""

from typing import Any


def decoder_tensors(dims: Any, **options: bool) -> list[Any]:
    return [dims.to_spec(**options)]

"""The experts to which a sampler sent the tokens that it read: a prompt, and all of its completion but the last."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

# An array of [tokens, layers, experts per token], in the narrowest unsigned type for the experts. JSON has base 64.
type Routes = Annotated[
    bytes,
    BeforeValidator(lambda value: b64decode(value) if isinstance(value, str) else value),
    PlainSerializer(lambda routes: b64encode(routes).decode(), when_used="json"),
]


def continued(earlier: Routes | None, latest: Routes | None, ids: Sequence[int], kept: int) -> Routes | None:
    """For the `ids` that an episode's latest turn read. The first `kept` keep the routes that they had before.

    A later turn may compute them again and route them otherwise, but it was these that sampled the earlier turns.
    """
    if earlier is None or latest is None:
        return latest
    edge = kept * len(latest) // len(ids)
    return earlier[:edge] + latest[edge:]

"""Seeds that follow from the run's seed and a position, never from a rank."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed. Hashed, so that neighbouring positions or runs share no random stream."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1

"""Checksums of a checkpoint's files, and fingerprints of the weights that a checkpoint depends on but doesn't hold.

All are XXH3 with 128 bits, which is several times faster than a disk. They find damage, and not forgery.
"""

from math import prod
from pathlib import Path

import torch
from safetensors import safe_open
from xxhash import xxh3_128, xxh3_128_hexdigest

from hybrid_grpo.resharding.safetensors_io import WeightFiles, by_file

LONGEST_HEADER = 100_000_000  # safetensors' own limit
FINGERPRINT_VALUES = 2**27  # how many of a model's values a fingerprint covers; changing this refuses every resume


def file_checksum(path: Path) -> str:
    """Return the checksum of a file that holds no tensors. The others get theirs as they are written and loaded."""
    return xxh3_128_hexdigest(path.read_bytes())


def header_checksum(path: Path) -> str:
    """Return the checksum of a safetensors file's header, which is used long before the tensors are read."""
    with path.open("rb") as file:
        length = file.read(8)
        return xxh3_128_hexdigest(length + file.read(min(int.from_bytes(length, "little"), LONGEST_HEADER)))


def fingerprint(files: WeightFiles) -> str:
    """Return a checksum of the first and last rows of every tensor, or of all rows if the model is small.

    The values are rounded to bfloat16, so a copy of the model in that dtype or in other files has the same fingerprint.
    """
    values_at_each_end = FINGERPRINT_VALUES // (2 * len(files.tensors))
    digests = {}
    for path, tensors in by_file(files.tensors.values()).items():
        with safe_open(path, "pt") as file:
            for tensor in tensors:
                rows, length = max(values_at_each_end // prod(tensor.shape[1:]), 1), tensor.shape[0]
                ends = [slice(0, length)] if 2 * rows >= length else [slice(0, rows), slice(length - rows, length)]
                values = torch.cat([tensor.read(file, (end,)) for end in ends]).to(torch.bfloat16).view(torch.uint8)
                digests[tensor.name] = xxh3_128(values.numpy().data).digest()
    return xxh3_128_hexdigest(b"".join(digests[name] for name in sorted(digests)))

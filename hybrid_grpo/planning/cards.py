"""The GPUs that --gpu can name, with the peak rates from which a step's time is estimated."""

import re
from dataclasses import dataclass

from hybrid_grpo.errors import UserError


@dataclass(frozen=True)
class Card:
    """A GPU in its usual server. Rates are nominal peaks for one GPU, in GB/s in one direction unless noted."""

    name: str
    capability: tuple[int, int]
    gib: float  # as CUDA reports it, rounded down
    tflops: float  # dense bfloat16
    memory: float
    peer: float  # to another GPU of the node: NVLink, or PCIe where there is none
    network: float
    pcie: float


CARDS = (
    Card("H100", (9, 0), 79, 989, 3350, 450, 50, 64),
    Card("H100-PCIe", (9, 0), 79, 756, 2000, 64, 12.5, 64),
    Card("H100-NVL", (9, 0), 93, 835, 3900, 64, 12.5, 64),  # NVLink joins only pairs
    Card("H200", (9, 0), 139.5, 989, 4800, 450, 50, 64),
    Card("H800", (9, 0), 79, 989, 3350, 200, 50, 64),
    Card("H20", (9, 0), 95, 148, 4000, 450, 25, 64),
    Card("B200", (10, 0), 178, 2250, 8000, 900, 50, 64),
    Card("A100", (8, 0), 79, 312, 2039, 300, 25, 32),
    Card("A100-40GB", (8, 0), 39, 312, 1555, 300, 25, 32),
    Card("L40S", (8, 9), 44, 362, 864, 32, 12.5, 32),
    Card("RTX-4090", (8, 9), 23.5, 165, 1008, 32, 1.25, 32),
)
USUAL_CARD = CARDS[0]


def find_card(name: str) -> Card | None:
    """Return the card with the most specific name whose words all occur in `name`, such as "NVIDIA A100-SXM4-40GB"."""
    matches = [card for card in CARDS if _words(card.name) <= _words(name)]
    return max(matches, key=lambda card: len(card.name), default=None)


def named_card(name: str) -> Card:
    """Return the card that --gpu names. Other words than "80GB" are refused, since they may state another size."""
    for card in CARDS:
        names = (card.name, f"{card.name}-80GB") if card.gib == USUAL_CARD.gib else (card.name,)
        if _letters(name) in map(_letters, names):
            return card
    raise UserError(
        f"--gpu {name!r} is not a known card. Use one of: {', '.join(card.name for card in CARDS)}. For another card, "
        "name the most similar one and give --gpu_memory_gb. The number of GPUs is --gpus."
    )


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]*\d+[a-z]*|[a-z]+", name.lower()))

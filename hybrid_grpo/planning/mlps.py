"""The activations of a layer's MLP or of its experts, in bytes, for a rank's part of a row."""

from dataclasses import dataclass

from hybrid_grpo.models.architecture import Experts
from hybrid_grpo.planning import overheads
from hybrid_grpo.planning.workload import Arrangement, Workload

ROUTER_BYTES = 10  # for each token and expert: the logit and the weight in float32, and the choice twice


@dataclass(frozen=True)
class MlpBytes:
    saved: int  # for the backward pass
    masks: int  # saved too, where its adapters have dropout
    forward: int  # at the fullest moment of a pass that saves nothing
    backward: int  # gradients in flight


def dense_mlp(work: Workload, way: Arrangement, tokens: int) -> MlpBytes:
    inputs = tokens * work.dims.hidden // (way.tp if way.sequence_parallel else 1)
    values = tokens * work.dims.intermediate // way.tp
    inner = values * work.itemsize
    held = 3 * inner  # gate, up and their product
    return MlpBytes(held, inputs + values, held, 2 * inner)


def mixture(work: Workload, way: Arrangement, tokens: int, experts: Experts) -> MlpBytes:
    """A rank routes its own tokens, and computes those that are sent to its experts."""
    own = tokens // way.tp
    rows = int(own * experts.per_token * (overheads.BUSIEST_EXPERT_RANK if way.ep > 1 else 1))
    wide, inner = (rows * width * work.itemsize for width in (work.dims.hidden, experts.intermediate))
    router = own * experts.count * ROUTER_BYTES
    # A frozen stack needs no input. Gate and up, the activation and its product with up are always kept.
    saved = router + (4 * inner if work.lora else wide + 5 * inner)
    stack = experts.count // way.ep * 2 * experts.intermediate * work.dims.hidden * work.itemsize
    # Rows are copied as they are sorted for the ranks, sent, and sorted for the experts; and so on their way back.
    moving = (4 if way.ep > 1 else 3) * wide
    return MlpBytes(saved, 0, router + moving + 4 * inner, moving if work.lora else max(moving, 2 * stack))

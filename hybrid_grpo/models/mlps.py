"""The blocks that work on each token alone: a dense MLP, and a mixture of experts."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from hybrid_grpo.models.blocks import Activations, Block, PassShape, Split, TensorSpec, projection

# Names within a layer. A stack holds its experts' rows one after the other; engines view it as [experts, out, in].
ROUTER, GATE_UP_STACK, DOWN_STACK = "mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
ROUTER_BIAS = "mlp.gate.e_score_correction_bias"

GROUPED_MM_MULTIPLE = 8  # a grouped matrix product needs widths that are multiples of this
ROUTER_BYTES = 4  # for each token and expert: the logit in float32
ROW_BYTES = 40  # for each token and chosen expert: indices of the choice and of its rows, and copies of its weight


@dataclass(frozen=True)
class DenseMLP(Block):
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    intermediate: int
    activation: Literal["silu", "gelu_tanh"] = "silu"
    fused_in_files: bool = False  # the checkpoint has one gate_up_proj

    vllm_reserves_workspace: ClassVar[bool] = False

    @property
    def active_width(self) -> int:
        """The inner width that one token passes through."""
        return self.intermediate

    def tensors(self, hidden: int) -> list[TensorSpec]:
        gate_up_names = "mlp.gate_up_proj.weight", "mlp.linear_fc1.weight"
        down_names = "mlp.down_proj.weight", "mlp.linear_fc2.weight"
        gate = projection("mlp.gate_proj.weight", (self.intermediate, hidden), Split.ROWS, *gate_up_names)
        down = projection("mlp.down_proj.weight", (hidden, self.intermediate), Split.COLUMNS, *down_names)
        if self.fused_in_files:
            shape, sections = (2 * self.intermediate, hidden), (self.intermediate, self.intermediate)
            return [replace(gate, name=gate.fused_name, shape=shape, sections=sections), down]
        return [gate, replace(gate, name="mlp.up_proj.weight"), down]

    def constants(self) -> list[TensorSpec]:
        return []

    def allows_tp(self, size: int) -> bool:
        return self.intermediate % size == 0

    def describe_sizes(self) -> str:
        return f"MLP width {self.intermediate}"

    def sampler_workspace(self, hidden: int, tp: int) -> int:
        """Return the number of temporary values that a token needs on one rank of a sampler."""
        return 3 * self.intermediate // tp

    def activations(self, shape: PassShape) -> Activations:
        values = shape.tokens * self.intermediate // shape.tp
        inner = values * shape.itemsize
        saved = (3 if self.activation == "silu" else 4) * inner  # gate, up and their product; GELU is not fused
        return Activations(saved, dropout_masks=shape.hidden_values + values, forward=saved, backward=2 * inner)


@dataclass(frozen=True)
class SharedExpert:
    """A SwiGLU MLP that every token passes through, beside its routed experts. TP splits it like a dense MLP."""

    module: str  # its name in the checkpoint
    intermediate: int
    gated: bool = False  # a sigmoid of one more projection multiplies its output

    def tensors(self, hidden: int) -> list[TensorSpec]:
        tensors = [
            replace(
                tensor,
                name=tensor.name.replace("mlp", f"mlp.{self.module}"),
                fused_name=tensor.fused_name.replace("mlp", f"mlp.{self.module}"),
                megatron_name=tensor.megatron_name.replace("mlp", "mlp.shared_experts"),
            )
            for tensor in DenseMLP(self.intermediate).tensors(hidden)
        ]
        if self.gated:
            name = f"mlp.{self.module}_gate.weight"
            tensors.append(TensorSpec(name, (1, hidden), Split.NONE, name, "mlp.shared_experts.gate_weight"))
        return tensors


@dataclass(frozen=True)
class Experts(Block):
    """A mixture of SwiGLU experts, with its router."""

    count: int
    per_token: int
    intermediate: int  # of one expert
    renormalized: bool = True  # the chosen experts' weights sum to 1
    # With a sigmoid, each expert has a fixed bias that counts for choosing it, but not for its weight.
    score: Literal["softmax", "sigmoid"] = "softmax"
    scale: float = 1.0  # multiplies the routed experts' weights
    shared: SharedExpert | None = None

    needs_sequence_parallel: ClassVar[bool] = True  # so that each token goes to its experts from one rank
    vllm_reserves_workspace: ClassVar[bool] = True  # once, at start-up

    @property
    def active_width(self) -> int:
        """The inner width that one token passes through, over all its experts."""
        return self.per_token * self.intermediate + (self.shared.intermediate if self.shared else 0)

    def tensors(self, hidden: int) -> list[TensorSpec]:
        tensors = [TensorSpec(ROUTER, (self.count, hidden), Split.NONE, ROUTER, "mlp.router.weight")]
        projections = (
            ("gate_proj", (self.intermediate, hidden), Split.ROWS, GATE_UP_STACK, "linear_fc1"),
            ("up_proj", (self.intermediate, hidden), Split.ROWS, GATE_UP_STACK, "linear_fc1"),
            ("down_proj", (hidden, self.intermediate), Split.COLUMNS, DOWN_STACK, "linear_fc2"),
        )
        for expert in range(self.count):
            for module, shape, split, stack, linear in projections:
                name = f"mlp.experts.{expert}.{module}.weight"
                checkpoint_key = f"mlp.experts.experts.{expert}.{linear}.weight"
                tensors.append(TensorSpec(name, shape, split, stack, checkpoint_key, expert=expert))
        return tensors + (self.shared.tensors(hidden) if self.shared else [])

    def constants(self) -> list[TensorSpec]:
        bias = TensorSpec(ROUTER_BIAS, (self.count,), Split.NONE, ROUTER_BIAS, "mlp.router.selection_bias")
        return [bias] if self.score == "sigmoid" else []

    def allows_tp(self, size: int) -> bool:
        return self.intermediate % size == 0 and (self.shared is None or self.shared.intermediate % size == 0)

    def allows_vllm_tp(self, size: int) -> bool:
        """Return whether vLLM accepts this TP size. It refuses more ranks than experts."""
        return self.allows_tp(size) and size <= self.count

    def whole_in_vllm(self, tp: int) -> bool:
        """Return whether vLLM's TP ranks hold whole experts (its expert parallelism), or else a slice of each."""
        return self.allows_ep(tp)

    def allows_ep(self, size: int) -> bool:
        return self.count % size == 0

    def describe_sizes(self) -> str:
        return f"{self.count} experts, MLP width {self.intermediate}"

    def find_problem(self, hidden: int) -> str | None:
        if not 1 <= self.per_token <= self.count:
            return f"sends each token to {self.per_token} of {self.count} experts. Correct those values."
        if self.intermediate % GROUPED_MM_MULTIPLE or hidden % GROUPED_MM_MULTIPLE:
            return (
                f"has experts whose widths are no multiples of {GROUPED_MM_MULTIPLE}, as a grouped matrix product "
                "needs. Use another model."
            )
        return None

    def sampler_workspace(self, hidden: int, tp: int) -> int:
        """Return the number of temporary values that a token needs: two buffers, with a row for each of its experts."""
        inner = self.intermediate if self.whole_in_vllm(tp) else self.intermediate // tp
        return self.per_token * (max(hidden, inner) + max(hidden, 2 * inner))

    def activations(self, shape: PassShape) -> Activations:
        """Return the memory of a rank that routes its own tokens, and computes the tokens sent to its experts."""
        own_tokens = shape.tokens // shape.tp
        rows = int(own_tokens * self.per_token * (shape.expert_imbalance if shape.ep > 1 else 1))
        inputs, inner = rows * shape.hidden * shape.itemsize, rows * self.intermediate * shape.itemsize
        router = own_tokens * self.count * ROUTER_BYTES + rows * ROW_BYTES
        # Gate and up are always saved. Only trained experts also save the inputs of their two products.
        saved = router + (2 * inner if shape.frozen else inputs + 3 * inner)
        if self.shared:  # gate, up, the activation and the product; and for its gate, its output
            saved += 4 * shape.tokens * self.shared.intermediate // shape.tp * shape.itemsize
            saved += shape.hidden_values * shape.itemsize if self.shared.gated else 0
        # With EP, the rows are copied as they are sent and as they are sorted by expert; and again on their way back.
        exchange = 2 * inputs if shape.ep > 1 else 0
        forward = router + inputs + inner + max(inputs, 2 * inner)
        matrices = 0 if shape.frozen else self.count // shape.ep * self.intermediate * shape.hidden * shape.itemsize
        # The gradients that are alive at the down projection, at SwiGLU, and at the gate and up projections.
        backward = max(exchange, inputs + inner + matrices, 3 * inner, inputs + 2 * matrices)
        return Activations(saved, dropout_masks=0, forward=forward, backward=backward)

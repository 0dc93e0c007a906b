"""How the ranks divide a model and its rows among them."""

from dataclasses import dataclass

from hybrid_grpo.config.engines import ParallelSettings

ROWS_PER_STAGE = 4  # a pipeline needs several micro-batches per stage to keep busy


@dataclass(frozen=True)
class Mesh:
    """The trainer's parallel sizes. Data parallelism is what remains of the ranks."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1  # takes no ranks of its own: it divides the experts among a stage's

    @classmethod
    def given(cls, settings: ParallelSettings) -> "Mesh":
        """With 1 for each size that is left out."""
        return cls(
            settings.tensor_model_parallel_size or 1,
            settings.pipeline_model_parallel_size or 1,
            settings.context_parallel_size or 1,
            settings.expert_model_parallel_size or 1,
        )

    @property
    def replica_ranks(self) -> int:
        return self.tp * self.cp * self.pp

    def divides(self, ranks: int) -> bool:
        return ranks % self.replica_ranks == ranks % (self.ep * self.pp) == 0

    def in_words(self, ranks: int, after_tp: str = "") -> str:
        context, experts = f" x CP {self.cp}" * (self.cp > 1), f", EP {self.ep}" * (self.ep > 1)
        return f"TP {self.tp}{after_tp}{context} x PP {self.pp} x DP {ranks // self.replica_ranks}{experts}"

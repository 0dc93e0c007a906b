"""The completions that --partial_rollouts carries from one rollout to the next."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.records import Completion, FinishReason, Routes
from hybrid_grpo.rollout.base import Request, Response, SamplingOptions
from hybrid_grpo.rollout.text import completes_stop_word, completion_text


@dataclass(frozen=True)
class PartialCompletion:
    """The tokens that a completion has so far."""

    ids: Sequence[int] = field(default_factory=lambda: array("i"))
    logprobs: Sequence[float] = field(default_factory=lambda: array("f"))  # each of the weights that sampled its token
    policy_versions: tuple[tuple[int, int], ...] = ()  # (first token, version)
    finish_reason: FinishReason | None = None  # None while it is unfinished
    routes: Routes | None = None

    def continued(self, start: Request) -> Request:
        """Return the request that continues this completion, given the request that started it.

        The seed stays the same. Every sampler derives a token's noise from the seed and the token's position, so no
        noise is used twice, and under unchanged weights a pause changes no token.
        """
        options = replace(start.options, max_tokens=start.options.max_tokens - len(self.ids))
        return replace(start, prompt_ids=(*start.prompt_ids, *self.ids), options=options)

    def extended(
        self, start: Request, response: Response, policy_version: int, tokenizer: PreTrainedTokenizerBase
    ) -> "PartialCompletion":
        """Return this completion with the tokens of the response to `continued(start)`."""
        if not response.ids:  # it was still in the sampler's queue
            return self
        ids, logprobs = array("i", [*self.ids, *response.ids]), array("f", [*self.logprobs, *response.logprobs])
        stop_word_end = self._end_of_split_stop_word(ids, start.options.stop_words, tokenizer)
        end = stop_word_end or len(ids)
        finish_reason: FinishReason | None = "length" if end == start.options.max_tokens else None
        if stop_word_end or response.finish_reason == "stop":
            finish_reason = "stop"
        versions = self.policy_versions
        if not versions or versions[-1][1] != policy_version:
            versions += ((len(self.ids), policy_version),)
        routes = response.routes  # of every token but the last
        if routes is not None:
            # The sampler has routed the earlier tokens again, but the earlier routes produced the samples.
            earlier, token_bytes = self.routes or b"", len(routes) // (len(start.prompt_ids) + len(ids) - 1)
            routes = earlier + routes[len(earlier) : (len(start.prompt_ids) + end - 1) * token_bytes]
        return PartialCompletion(ids[:end], logprobs[:end], versions, finish_reason, routes)

    def finished(self, options: SamplingOptions, tokenizer: PreTrainedTokenizerBase) -> Completion:
        """Return the Completion that this has become."""
        assert self.finish_reason
        text, versions = completion_text(tokenizer, self.ids, options.stop_ids), self.policy_versions
        completion = Completion(tuple(self.ids), tuple(self.logprobs), self.finish_reason, text, versions[0][1])
        return replace(completion, routes=self.routes, policy_versions=versions if len(versions) > 1 else None)

    def _end_of_split_stop_word(
        self, ids: Sequence[int], words: Sequence[str], tokenizer: PreTrainedTokenizerBase
    ) -> int | None:
        """Return the length of `ids` up to a stop word that began before the pause, which the sampler can't see."""
        if not (self.ids and words):
            return None
        last = min(len(self.ids) + max(len(word.encode()) for word in words), len(ids))
        ends = range(len(self.ids) + 1, last + 1)
        return next((end for end in ends if completes_stop_word(tokenizer, ids[:end], words)), None)


type PartialGroups = Mapping[int, tuple[PartialCompletion, ...]]  # by group id


class CarriedGroups:
    """This rank's groups that have been started, and not yet trained on.

    A group stays on the leader of the replica that samples it. Only after a resume does every rank hold every group,
    until the next rollout divides them.
    """

    def __init__(self) -> None:
        self.current: dict[int, tuple[PartialCompletion, ...]] = {}
        self.committed: PartialGroups = {}  # without the generation under way, for a checkpoint

    def commit(self, open_ids: Collection[int]) -> None:
        """End a generation, and keep only the groups that are still open."""
        self.current = {group: completions for group, completions in self.current.items() if group in open_ids}
        self.committed = dict(self.current)

    def restore(self, groups: PartialGroups) -> None:
        self.current, self.committed = dict(groups), groups

"""An episode as one sequence of tokens, which only ever grows at its end.

The conversation is never tokenized again: that would change what was sampled, and templates rewrite earlier turns.
"""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from hybrid_grpo.data.messages import Message
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.records import FinishReason
from hybrid_grpo.rollout.base import Response
from hybrid_grpo.rollout.multi_turn.scheduler import MultiTurnContext, SchedulerError, Tokens, common_prefix_length
from hybrid_grpo.rollout.text import completion_text

_MARK = "\ue000the answer\ue000"  # stands in for the model's message, to find what the template writes after it
_PROBE = "HybridGrpoProbe"  # plain letters, since some templates write a tool's result as JSON


def render_prompt(template: ChatTemplate, messages: Sequence[Message], where: str) -> str:
    """Render the text that the model continues. A final assistant message is left open."""
    if messages[-1]["role"] == "assistant":
        return template.render(messages[:-1], where) + messages[-1]["content"]
    return template.render(messages, where)


@dataclass(frozen=True)
class Transcript:
    """An episode's messages and tokens so far."""

    multi_turn: MultiTurnContext
    template: ChatTemplate  # with the episode's tools
    where: str  # the dataset row, for error messages
    stop_ids: Collection[int]
    messages: Sequence[Message]  # the prompt and the tokens, as messages
    past: Tokens  # after the prompt, and before the latest turn
    turn: Tokens = field(default_factory=Tokens)
    finish_reason: FinishReason = "stop"  # of the latest turn
    spans: tuple[tuple[int, int], ...] = ()  # where each assistant message starts and ends in `tokens`

    @property
    def tokens(self) -> Tokens:
        return self.past + self.turn

    @property
    def turn_text(self) -> str:
        """The text of the latest turn, without its stop token."""
        return self._decode(self._turn_without_stop.ids)

    def with_response(self, response: Response) -> "Transcript":
        """Return the transcript with a newly sampled turn."""
        turn = Tokens(response.ids, response.logprobs, (True,) * len(response.ids))
        new = replace(self, turn=turn, finish_reason=response.finish_reason)
        messages, spans, start = list(self.messages), list(self.spans), len(self.past)
        before = messages.pop() if messages[-1]["role"] == "assistant" else {"role": "assistant", "content": ""}
        if spans and spans[-1][1] == start:
            start = spans.pop()[0]
        messages.append(before | {"content": before["content"] + new.turn_text})
        return replace(new, messages=messages, spans=(*spans, (start, len(self.past) + len(turn))))

    def edits_closed_turn(self, messages: Sequence[Message]) -> bool:
        """Return whether `messages` edit the model's latest message and also add messages after it."""
        count = len(self.messages)
        return len(messages) > count and messages[count - 1]["content"] != self.messages[-1]["content"]

    def with_messages(self, messages: Sequence[Message], replacement: Tokens | None) -> "Transcript":
        """Return the transcript for the next turn, given the `messages` that the scheduler has edited or extended."""
        count = len(self.messages)
        latest = messages[count - 1] if len(messages) >= count else {}
        if messages[: count - 1] != self.messages[:-1] or latest.get("role") != "assistant":
            raise SchedulerError(
                "changed or removed an earlier message. An episode is one sequence of tokens, so add messages, or "
                "edit the model's latest."
            )
        if len(messages) > count:
            turn = self.turn if replacement is None else replacement
            between = self._tokenize_between_turns(turn, messages)
        elif replacement is None:
            turn, between = self._tokenize_edit(messages[-1]["content"]), Tokens()
        else:  # the model will continue its message, so drop the stop token
            turn, between = (
                replacement[: len(self._turn_without_stop) if replacement.ids == self.turn.ids else None],
                Tokens(),
            )
        spans = (*self.spans[:-1], (self.spans[-1][0], len(self.past) + len(turn)))
        return replace(self, messages=messages, past=self.past + turn + between, turn=Tokens(), spans=spans)

    @property
    def _turn_without_stop(self) -> Tokens:
        """The latest turn without its stop token. The token that completes one of --stop_words is text, and stays."""
        return self.turn[:-1] if self.finish_reason == "stop" and self.turn.ids[-1] in self.stop_ids else self.turn

    def _decode(self, ids: Sequence[int]) -> str:
        return completion_text(self.multi_turn.tokenizer, ids, self.stop_ids)

    def _tokenize_edit(self, content: str) -> Tokens:
        """Tokenize an edited turn: keep the sampled tokens while they match the new text, and mask the rest."""
        earlier, body, decode = (
            self.messages[-1]["content"].removesuffix(self.turn_text),
            self._turn_without_stop,
            self._decode,
        )
        if not content.startswith(earlier):
            raise SchedulerError(
                "changed the text of an earlier turn. It may edit only what the model wrote in the latest."
            )
        content = content.removeprefix(earlier)
        common = common_prefix_length(self.turn_text, content)
        kept = bisect_right(range(1, len(body) + 1), common, key=lambda count: len(decode(body.ids[:count])))
        while not content.startswith(decode(body.ids[:kept])):  # a character of several tokens was cut
            kept -= 1
        return body[:kept] + self._tokenize_masked(content.removeprefix(decode(body.ids[:kept])))

    def _tokenize_between_turns(self, turn: Tokens, messages: Sequence[Message]) -> Tokens:
        """Tokenize what the template writes between two turns, without the stop token if the model sampled that."""
        count = len(self.messages)
        marked = [*messages[: count - 1], {"role": "assistant", "content": _MARK}]
        # Without an agent template, the model's own knows one name for a tool's result.
        added = [each | {"role": "tool"} if each["role"] == "tool_response" else each for each in messages[count:]]
        _, found, text = render_prompt(self.template, marked + added, self.where).partition(_MARK)
        if not found:
            raise SchedulerError(
                "needs a chat template that shows the model's earlier messages, and this model's doesn't."
            )
        for message in added:
            self._check_role_rendered(marked, message)
        # Tokenized with the template's end token, as in a full text: a tokenizer may treat the start differently.
        ending = self._tokenize_masked(text.lstrip())
        has_ended = len(self._turn_without_stop) < len(self.turn) or not self._decode(turn.ids[-1:])
        return ending[1:] if has_ended and ending.ids[:1] == turn.ids[-1:] else self._tokenize_masked(text)

    def _check_role_rendered(self, before: Sequence[Message], message: Message) -> None:
        if (role := message["role"]) in self.multi_turn.shown_roles:
            return
        if _PROBE not in render_prompt(self.template, [*before, message | {"content": _PROBE}], self.where):
            raise SchedulerError(
                f"added a message with the role {role}, which the model's chat template skips. Use the role user, or "
                "the role tool with --agent_template hermes."
            )
        self.multi_turn.shown_roles.add(role)

    def _tokenize_masked(self, text: str) -> Tokens:
        return Tokens.masked(self.template.encode([text])[0])

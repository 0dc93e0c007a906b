"""An episode as one sequence of tokens, which only ever grows at its end.

The conversation is never tokenized again: that would change what was sampled, and templates rewrite earlier turns.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hybrid_grpo.data.messages import Message
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.records import FinishReason
from hybrid_grpo.rollout.base import Response
from hybrid_grpo.rollout.multi_turn.scheduler import Episodes, SchedulerError, Tokens, common_length

_MARK = "\ue000the answer\ue000"  # stands in for the model's message, to find what the template writes after it
_PROBE = "HybridGrpoProbe"  # plain letters, since some templates write a tool's result as JSON


def opening(template: ChatTemplate, messages: Sequence[Message], where: str) -> str:
    """The text after which the model goes on. A last message of the assistant stays open."""
    if messages[-1]["role"] == "assistant":
        return template.render(messages[:-1], where) + messages[-1]["content"]
    return template.render(messages, where)


@dataclass(frozen=True)
class Transcript:
    rules: Episodes
    template: ChatTemplate  # with the episode's tools
    where: str
    messages: Sequence[Message]  # what the prompt and the tokens say
    past: Tokens  # after the prompt, and before the latest turn
    turn: Tokens = field(default_factory=Tokens)
    finish_reason: FinishReason = "stop"  # of the latest turn
    spans: tuple[tuple[int, int], ...] = ()  # where each message of the model's starts and ends

    @property
    def tokens(self) -> Tokens:
        return self.past + self.turn

    @property
    def said(self) -> str:
        """In the latest turn, without its stop token."""
        return self.rules.text(self._body.ids)

    def answered(self, response: Response) -> "Transcript":
        turn = Tokens(response.ids, response.logprobs, (True,) * len(response.ids))
        new = replace(self, turn=turn, finish_reason=response.finish_reason)
        messages, spans, start = list(self.messages), list(self.spans), len(self.past)
        before = messages.pop() if messages[-1]["role"] == "assistant" else {"role": "assistant", "content": ""}
        if spans and spans[-1][1] == start:
            start = spans.pop()[0]
        messages.append(before | {"content": before["content"] + new.said})
        return replace(new, messages=messages, spans=(*spans, (start, len(self.past) + len(turn))))

    def rewrites(self, messages: Sequence[Message]) -> bool:
        """Whether they change the model's latest message, and close it."""
        count = len(self.messages)
        return len(messages) > count and messages[count - 1]["content"] != self.messages[-1]["content"]

    def continued(self, messages: Sequence[Message], replacement: Tokens | None) -> "Transcript":
        """Ready for the next turn, once a scheduler has made `messages` of this one's."""
        count = len(self.messages)
        latest = messages[count - 1] if len(messages) >= count else {}
        if messages[: count - 1] != self.messages[:-1] or latest.get("role") != "assistant":
            raise SchedulerError(
                "changed or removed an earlier message. An episode is one sequence of tokens, so add messages, or "
                "edit the model's latest."
            )
        if len(messages) > count:
            turn = self.turn if replacement is None else replacement
            between = self._between(turn, messages)
        elif replacement is None:
            turn, between = self._edited(messages[-1]["content"]), Tokens()
        else:  # the message goes on, so the token that ended it goes
            turn, between = replacement[: len(self._body) if replacement.ids == self.turn.ids else None], Tokens()
        spans = (*self.spans[:-1], (self.spans[-1][0], len(self.past) + len(turn)))
        return replace(self, messages=messages, past=self.past + turn + between, turn=Tokens(), spans=spans)

    @property
    def _body(self) -> Tokens:
        return self.turn[:-1] if self.finish_reason == "stop" else self.turn

    def _edited(self, content: str) -> Tokens:
        """The turn's tokens for as long as they spell the new text, and then the rest of that text."""
        earlier, body, text = self.messages[-1]["content"].removesuffix(self.said), self._body, self.rules.text
        if not content.startswith(earlier):
            raise SchedulerError(
                "changed the text of an earlier turn. It may edit only what the model wrote in the latest."
            )
        content = content.removeprefix(earlier)
        common = common_length(self.said, content)
        kept = bisect_right(range(1, len(body) + 1), common, key=lambda count: len(text(body.ids[:count])))
        while not content.startswith(text(body.ids[:kept])):  # a character of several tokens was cut
            kept -= 1
        return body[:kept] + self._given(content.removeprefix(text(body.ids[:kept])))

    def _between(self, turn: Tokens, messages: Sequence[Message]) -> Tokens:
        """From the end of the model's text to the start of its next, less the stop token if the model wrote that."""
        count = len(self.messages)
        marked = [*messages[: count - 1], {"role": "assistant", "content": _MARK}]
        # Without an agent template, the model's own knows one name for a tool's result.
        added = [each | {"role": "tool"} if each["role"] == "tool_response" else each for each in messages[count:]]
        _, found, text = opening(self.template, marked + added, self.where).partition(_MARK)
        if not found:
            raise SchedulerError(
                "needs a chat template that shows the model's earlier messages, and this model's doesn't."
            )
        for message in added:
            self._require_shown(marked, message)
        # Tokenized with the template's end token, as in a whole text: a tokenizer may treat a text's start otherwise.
        ending = self._given(text.lstrip())
        has_ended = self.finish_reason == "stop" or not self.rules.text(turn.ids[-1:])
        return ending[1:] if has_ended and ending.ids[:1] == turn.ids[-1:] else self._given(text)

    def _require_shown(self, before: Sequence[Message], message: Message) -> None:
        if (role := message["role"]) in self.rules.shown_roles:
            return
        if _PROBE not in opening(self.template, [*before, message | {"content": _PROBE}], self.where):
            raise SchedulerError(
                f"added a message with the role {role}, which the model's chat template skips. Use the role user, or "
                "the role tool with --agent_template hermes."
            )
        self.rules.shown_roles.add(role)

    def _given(self, text: str) -> Tokens:
        return Tokens.given(self.template.encode([text])[0])

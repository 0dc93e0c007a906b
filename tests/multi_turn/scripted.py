"""Episodes in which the model's words are given, so that a test can say which tokens must come of them."""

import json
from datetime import datetime
from itertools import groupby

from hybrid_grpo.config.episodes import EpisodeSettings
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.records import Prompt
from hybrid_grpo.rollout.base import Replica, Response, SamplingOptions
from hybrid_grpo.rollout.generate import sample_groups
from hybrid_grpo.rollout.multi_turn.scheduler import MultiTurnContext
from tests.multi_turn.templates import REWRITING
from tests.support.tiny import VOCAB, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TOKENIZER.chat_template = REWRITING
END = "<|im_end|>"
STOP_WORD = "</move>"
NEXT = "<|im_start|>assistant\n<think>"


class Reciter:
    """Says its lines in turn to each episode, and finishes one request a step."""

    replica, policy_version = Replica(0, 1, True, None), 0

    def __init__(self, *lines):
        self.lines, self.asked, self.submissions, self.waiting = lines, [], [], []

    def submit(self, requests):
        self.submissions.append([request.id for request in requests])
        self.waiting += requests

    def step(self):
        request = self.waiting.pop(0)
        line = self.lines[sum(earlier.id == request.id for earlier in self.asked) % len(self.lines)]
        self.asked.append(request)
        ids = tuple(TOKENIZER.encode(line)[: request.options.max_tokens])
        logprobs = tuple(-token / 100 - 1 for token in ids)
        return [Response(request.id, ids, logprobs, "stop" if ids[-1] >= 256 or line.endswith(STOP_WORD) else "length")]


def play(scheduler, sampler, size=1, length=999, agent_template=None, columns=None, stats=None, **flags):
    """One group."""
    columns, messages = columns or {}, ({"role": "user", "content": "Hi"},)
    template = ChatTemplate(TOKENIZER, {}, datetime.now(), agent_template)
    text = template.with_tools(columns.get("tools"), "").render(messages, "")
    prompt = Prompt("data", 0, messages, columns, text, tuple(TOKENIZER.encode(text)), "data.jsonl, line 1")
    episodes = MultiTurnContext(
        EpisodeSettings(multi_turn_scheduler="mine", **flags), length, template, TOKENIZER, VOCAB
    )
    episodes.scheduler = scheduler(max_turns=flags.get("max_turns"), tokenizer=TOKENIZER)
    return sample_one_group(episodes, prompt, sampler, size, stats)


def play_with_tools(environments, sampler, size=1, length=999, room=9999, columns=None, episodes=None, **flags):
    """One group in an environment. Give `episodes` to go on with an earlier group's context."""
    episodes = episodes or tool_context(environments, length, room, **flags)
    messages = ({"role": "user", "content": "Hi"},)
    text = episodes.template.render(messages, "")
    prompt = Prompt("data", 0, messages, columns or {}, text, tuple(TOKENIZER.encode(text)), "data.jsonl, line 1")
    return sample_one_group(episodes, prompt, sampler, size)


def tool_context(environments, length=999, room=9999, tokenizer=TOKENIZER, **flags):
    template = ChatTemplate(tokenizer, {}, datetime.now(), "auto")
    settings = EpisodeSettings(environment=environments.name, **flags)
    episodes = MultiTurnContext(settings, length, template, tokenizer, VOCAB, room)
    episodes.start(environments)
    return episodes


def sample_one_group(episodes, prompt, sampler, size, stats=None):
    options = SamplingOptions(200, 1.0, 1.0, 0, (VOCAB - 3, VOCAB - 1))
    more = {"episodes": episodes, "stats": stats}
    (group,) = sample_groups(
        sampler, [(7, prompt)], num_generations=size, options=options, seed=1, tokenizer=TOKENIZER, **more
    )
    # The last turn was sampled after the very tokens that will be trained on.
    for index, completion in enumerate(group.completions):
        last = [request for request in sampler.asked if request.id == index][-1]
        assert (group.prompt.ids + completion.ids)[: len(last.prompt_ids)] == last.prompt_ids
    return group


def spelt(completion):
    """Its text, with what has a loss in square brackets."""
    runs = groupby(zip(completion.loss_mask, completion.ids, strict=True), lambda pair: pair[0])
    return "".join(("[{}]" if kept else "{}").format(TOKENIZER.decode([t for _, t in run])) for kept, run in runs)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"

"""The start of a group's episodes, at which a scheduler may change what each is asked."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

from hybrid_grpo.rewards.reward import place
from hybrid_grpo.rewards.swift_turns import RolloutInferRequest
from hybrid_grpo.rollout.episodes.replies import Misuse, as_json, messages_of
from hybrid_grpo.rollout.episodes.rules import Episodes
from hybrid_grpo.rollout.episodes.tokens import Tokens, common_length
from hybrid_grpo.rollout.episodes.transcript import Transcript, opening
from hybrid_grpo.runtime.records import Prompt


def first_request(prompt: Prompt, uuid: str) -> RolloutInferRequest:
    columns = deepcopy(dict(prompt.columns))
    columns.pop("messages", None)
    return RolloutInferRequest(deepcopy([*map(dict, prompt.messages)]), columns.pop("tools", None), columns, uuid)


def begin_transcripts(
    rules: Episodes, row: Prompt, requests: Sequence[RolloutInferRequest]
) -> tuple[Prompt, list[Transcript]]:
    """The group's prompt is what its requests have in common. The rest of each starts its episode, masked."""
    where, tools = place(row), row.columns.get("tools")
    transcripts, prompts, unedited = [], [], as_json([row.messages, tools])
    for request in requests:
        messages, template = messages_of(request), rules.template.with_tools(request.tools, where)
        if request.tools and not template.is_hermes:
            rules.say_once("tools", f"has tools on {where}. The model sees them only with --agent_template hermes.")
        transcripts.append(Transcript(rules, template, where, messages, Tokens()))
        if as_json([messages, request.tools]) == unedited:
            prompts.append(row)
        else:
            text = opening(template, messages, where)
            prompts.append(replace(row, messages=tuple(messages), text=text, ids=tuple(template.encode([text])[0])))
    if (growth := max(len(prompt.ids) for prompt in prompts) - len(row.ids)) >= rules.max_tokens:
        raise Misuse(
            f"made the prompt {growth} tokens longer, which leaves none of the episode's {rules.max_tokens}. "
            f"Raise --{rules.settings.length_flag}."
        )
    shared = prompts[0].ids[: common_length(*{prompt.ids for prompt in prompts})]
    if not shared:
        raise Misuse("gave a group's prompts different first tokens. Start them all with the same system message.")
    common = prompts[0]
    if any(prompt.ids != shared for prompt in prompts):
        common = replace(row, ids=shared, text=str(rules.tokenizer.decode(shared, clean_up_tokenization_spaces=False)))
    rests = (Tokens.given(prompt.ids[len(shared) :]) for prompt in prompts)
    return common, [replace(each, past=rest) for each, rest in zip(transcripts, rests, strict=True)]

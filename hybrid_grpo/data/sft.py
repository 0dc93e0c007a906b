"""Tokenizes the conversations of --chord_sft_dataset for CHORD's SFT loss."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, islice

from hybrid_grpo.data.dataset import ROWS_PER_BATCH, Digests
from hybrid_grpo.data.load import DatasetReader, DatasetSpec
from hybrid_grpo.data.messages import Message, conversation, has_plain_prompt, response, system_prompt
from hybrid_grpo.data.rows import Row
from hybrid_grpo.data.store import Item, PromptWriter, StoredPrompts
from hybrid_grpo.data.template import ChatTemplate, check_characters
from hybrid_grpo.data.tools import tools_in
from hybrid_grpo.errors import UserError, notify
from hybrid_grpo.records import SFTExample

FLAG = "--chord_sft_dataset"
_THINK = "<think>"
_MARK = "\ue000"  # stands in for an answer, to find what the template writes after one

type Part = tuple[str, bool]  # text, and whether the assistant says it


@dataclass(frozen=True)
class SFTDataset:
    rows: StoredPrompts[SFTExample]
    digests: Mapping[str, str]  # by dataset

    @property
    def longest(self) -> int:
        return int(self.rows.lengths.max(initial=0))


def load_sft_dataset(
    names: Sequence[str], reader: DatasetReader, template: ChatTemplate, stop_ids: Sequence[int], limit: int
) -> SFTDataset:
    """Read and tokenize SFT examples.

    Those over `limit` tokens are dropped, since a truncated example would teach the model not to stop.
    """
    settings, store, digests = reader.settings, PromptWriter(), Digests()
    system = system_prompt(settings.system)

    def parts(row: Row) -> list[Part]:
        plain = not settings.use_chat_template and has_plain_prompt(row)
        return list(_plain_parts(row, template) if plain else _chat_parts(row, system, template))

    def tokenize_dataset(spec: DatasetSpec) -> Iterator[Item[SFTExample]]:
        for batch in batched(reader.read(spec).rows, ROWS_PER_BATCH):
            cut = [parts(row) for _, row in batch]
            # Each part on its own, so that no token spans the end of a prompt, as none can in sampling.
            encoded = iter(template.encode([text for each in cut for text, _ in each]))
            for (index, row), each in zip(batch, cut, strict=True):
                digests.add(str(spec), index, row.columns)
                made = _join_parts(each, list(islice(encoded, len(each))), template, stop_ids)
                yield made, index, made.prompt_ids + made.ids, ()

    rows = store.write(list[Item[SFTExample]]())
    for spec in (DatasetSpec.parse(FLAG, name) for name in names):
        examples = store.write(tokenize_dataset(spec))
        if not (kept := examples.select(examples.lengths <= limit)):
            raise UserError(f"{spec}: every row has over {limit} tokens. Raise --max_length, or give shorter ones.")
        if dropped := len(examples) - len(kept):
            notify(f"Dropped {dropped:,} of the {len(examples):,} rows of {spec}, which have over {limit} tokens.")
        rows += kept
    return SFTDataset(rows, digests.by_dataset)


def _plain_parts(row: Row, template: ChatTemplate) -> Iterator[Part]:
    yield template.plain(conversation(row, None)[-1]["content"], row.where), False
    yield check_characters(response(row)["content"], row.where), True


def _chat_parts(row: Row, system: str | None, template: ChatTemplate) -> Iterator[Part]:
    """Yield the conversation's text as it would be if the model had sampled each answer in turn.

    Rendering the whole conversation would give other text, since templates rewrite earlier answers.
    """
    template = template.with_tools(tools_in(row.columns), row.where)
    turns = [*conversation(row, system), response(row)]
    first_user = next(index for index, turn in enumerate(turns) if turn["role"] == "user")
    masked: list[Message] = []  # the turns so far, with the mark for the latest answer
    ending = None
    for index, turn in enumerate(turns):
        if turn["role"] != "assistant" or index < first_user:
            masked.append(turn)
            continue
        prompt = template.render(turns[:index], row.where)
        if ending is None:
            yield prompt, False
        else:
            yield template.render(masked, row.where).rpartition(_MARK)[2].removeprefix(ending), False
        masked = [*turns[:index], {"role": "assistant", "content": _MARK}]
        ending = template.render(masked, row.where, add_generation_prompt=False).rpartition(_MARK)[2].rstrip()
        answered = template.render(turns[: index + 1], row.where, add_generation_prompt=False)
        yield _answer(turn["content"], prompt, answered, ending), True


def _answer(content: str, prompt: str, answered: str, ending: str) -> str:
    """Return the text that the template adds for an answer, including tool calls.

    If the template changes the prompt or drops part of the answer, return the answer's own content and the ending.
    """
    added = answered[len(prompt) :].rstrip()
    if answered.startswith(prompt) and "".join(content.split()) in "".join(added.split()):
        return added
    if prompt.rstrip().endswith(_THINK) and content.startswith(_THINK):  # the template has opened the reasoning
        content = content.removeprefix(_THINK).lstrip()
    return content + ending


def _join_parts(parts: list[Part], ids: list[list[int]], template: ChatTemplate, stop_ids: Sequence[int]) -> SFTExample:
    """Join the tokenize_dataset parts into an example that ends with a stop token."""
    prompt, *rest = ids
    if not set(rest[-1][-1:]) & set(stop_ids) and template.eos_id is not None:
        rest[-1].append(template.eos_id)
    mask = tuple(said for (_, said), ids in zip(parts[1:], rest, strict=True) for _ in ids)
    return SFTExample(tuple(prompt), tuple(token for ids in rest for token in ids), mask)

"""Whatever a file holds, it gives the rows that were written or a UserError."""

import csv
import gzip
import io
import json
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow.parquet import write_table

from hybrid_grpo.config.algorithm import EvaluationSettings
from hybrid_grpo.config.inputs import DataSettings
from hybrid_grpo.data.dataset import PromptMaker, digests, load_splits
from hybrid_grpo.data.load import DatasetReader
from hybrid_grpo.data.sft import load_sft_dataset
from hybrid_grpo.errors import UserError
from tests.data.reading import read
from tests.support.tiny import tiny_tokenizer

SEEDED = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
WORDS = "messages prompt Question conversations instruction input system answer role content from value tool_calls text"
KEYS = st.sampled_from(WORDS.split())
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff") | st.sampled_from(',;\t|"\n '), max_size=9)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT | st.just("\ud83d")
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=4)
ROLES = st.sampled_from(["user", "assistant", "system", "tool", "human", "gpt"]) | VALUES
TURNS = st.lists(
    st.fixed_dictionaries({"role": ROLES, "content": TEXT | VALUES}, optional={"tool_calls": VALUES})
    | st.fixed_dictionaries({"from": ROLES, "value": TEXT | VALUES}),
    max_size=3,
)
ROWS = st.lists(st.dictionaries(KEYS, TEXT | TURNS | VALUES, max_size=3), min_size=1, max_size=3)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])
DAMAGE = st.binary(max_size=3) | st.sampled_from([bytes([sign]) for sign in b'"\\,;\n\r[]{}:\xff'])


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def load(name, tokenizer, **flags):
    data = DataSettings(dataset=(name,), **flags)
    maker = PromptMaker(data, tokenizer, 60)
    with suppress(UserError):
        prompts = load_splits(maker, reader := DatasetReader(data), EvaluationSettings()).train
        assert all(tokenizer.encode(prompt.text) == list(prompt.ids) for prompt in prompts)
        digests((prompt.dataset, prompt.row, prompt.columns) for prompt in prompts)
        reader.finish()
    with suppress(UserError):
        shown = load_sft_dataset([name], DatasetReader(data), maker.template, [], 99).rows
        assert all(any(row.loss_mask) for row in shown)


@SEEDED
@given(ROWS, st.sampled_from(["lines", "array", "indented"]), ENCODINGS, LINE_ENDS)
def test_json_gives_back_what_was_written(rows, form, encoding, line_end):
    lines = "\n".join(json.dumps(row | {"id": 1}, indent=1 if form == "indented" else None) for row in rows)
    text = json.dumps([row | {"id": 1} for row in rows], indent=1) if form == "array" else lines
    found, _ = read("a.json", text.replace("\n", line_end).encode(encoding))
    assert json.dumps([row.columns for row in found]) == json.dumps([row | {"id": 1} for row in rows])


@SEEDED
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1), st.sampled_from(",;\t|"), ENCODINGS, LINE_ENDS, st.booleans())
def test_a_table_gives_back_what_was_written(pairs, separator, encoding, line_end, quote_all):
    rows = [{"id": f"{number:03}", "question": first, "answer": second} for number, (first, second) in enumerate(pairs)]
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    writer = csv.DictWriter(text := io.StringIO(newline=""), rows[0], delimiter=separator, quoting=quoting)
    for row in [dict(zip(rows[0], rows[0], strict=True)), *rows]:
        writer.writerow(row)
        text.seek(text.tell() - 2)  # only a record's own \r\n is replaced, and none inside a cell
        text.write(line_end)
        text.truncate()
    found, _ = read("a.csv", text.getvalue().encode(encoding))
    assert [row.columns for row in found] == rows


@SEEDED
@given(ROWS, st.dictionaries(st.lists(KEYS | st.just("0"), min_size=1).map(".".join), KEYS, max_size=1), st.booleans())
def test_rows_of_any_shape_give_prompts_or_a_message(tokenizer, rows, columns, use_chat_template):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    load("a.jsonl", tokenizer, columns=columns, use_chat_template=use_chat_template)


def samples():
    rows = [{"prompt": [{"role": "user", "content": "Café?"}], "answer": "007"}] * 2
    write_table(pa.Table.from_pylist(rows), parquet := io.BytesIO())
    table = 'Title\nquestion,answer\n"Café, ""noir""?",007\nTea?,1\n'
    return {
        "a.jsonl": "\n".join(map(json.dumps, rows)).encode(),
        "a.json": json.dumps(rows, indent=1).encode(),
        "a.csv": table.encode(),
        "a.tsv": table.replace(",", "\t").encode("utf-16"),
        "a.csv.gz": gzip.compress(table.encode(), mtime=0),
        "a.parquet": parquet.getvalue(),
    }


@settings(SEEDED, max_examples=600)
@given(st.sampled_from(list(samples().items())), st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 3), DAMAGE)))
def test_a_damaged_file_gives_prompts_or_a_message(tokenizer, sample, edits):
    name, content = sample
    for place, removed, added in edits[:3]:
        place %= len(content)
        content = content[:place] + added + content[place + removed :]
    Path(name).write_bytes(content)
    load(name, tokenizer)

import gzip
import json
import tracemalloc

import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from hybrid_grpo.errors import UserError
from tests.data.reading import read

WRITERS = {
    "a.jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "a.json": lambda rows: json.dumps(rows, ensure_ascii=False).replace("}, ", "},\n"),
    "a.csv": lambda rows: "prompt\n" + "\n".join(f'"{row["prompt"]}"' for row in rows[1:]),
    "a.parquet": lambda rows: write_table(pa.Table.from_pylist(rows), "a.parquet"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_limit_is_on_a_rows_bytes_and_not_on_the_files(name):
    rows = [{"prompt": "small"}, *[{"prompt": "é" * 300_000}] * 4]
    assert read(name, WRITERS[name](rows), max_row_mb=1)[0][-1].columns == rows[-1]
    with pytest.raises(UserError, match=rf"{name}, (line 2|row 1): the row is over 0.5 MB. Raise --max_row_mb"):
        read(name, max_row_mb=0.5)


@pytest.mark.parametrize(
    ("name", "start", "part"),
    [
        ("a.jsonl", b'{"a": "', b"x"),
        ("a.json", b'[{"a": "', b"x"),
        ("a.json", b'[{"a": [', b"true,\t"),
        ("a.json", b'{\n"a": [', b" " * 90 + b"1,\n"),
        ("a.csv", b'prompt\n"', b"x" * 99 + b"\n"),
    ],
)
def test_a_huge_row_is_refused_before_it_is_in_memory(name, start, part):
    content = gzip.compress(start) + gzip.compress(part * (2**20 // len(part))) * 300
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="the row is over 1 MB"):
            read(f"{name}.gz", content, max_row_mb=1)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", ["\n%s", "[\n%s]"])
def test_a_row_may_be_nested_64_deep(form):
    def nested(depth):
        return form % ('{"a": ' + "[" * (depth - 1) + "]" * (depth - 1) + ', "text": "' + "[" * 99 + '"}')

    assert len(read("a.json", nested(64))[0]) == 1
    for depth in (65, 100_000):
        with pytest.raises(UserError, match=r"a.json, line 2: the row is nested over 64 deep"):
            read("a.json", nested(depth))


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_that_is_far_larger_than_the_limit_keeps_its_rows_and_its_places(indent):
    rows = [{"prompt": "é\n" * (row % 40), "n": [row, True, 1e-5]} for row in range(300)]
    text = json.dumps(rows, indent=indent)
    found = read("a.json", text, max_row_mb=0.0005)[0]
    assert [row.columns for row in found] == rows
    assert found[-1].where == f"a.json, line {text.count(chr(10), 0, text.rindex('{')) + 1}"
    broken = text[:-30] + text[-30:].replace("true", "oops")
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(broken)
    with pytest.raises(
        UserError, match=rf"line {expected.value.lineno}: invalid JSON .*column {expected.value.colno}\)"
    ):
        read("a.json", broken, max_row_mb=0.0005)

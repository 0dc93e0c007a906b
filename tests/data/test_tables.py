"""CSV, TSV and Parquet, and --columns."""

import gzip
import json

import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from hybrid_grpo.cli.main import main
from hybrid_grpo.data.messages import conversation
from hybrid_grpo.errors import UserError
from tests.data.reading import read

CLEAN = 'Question,answer\n"Café, or ""tea""?",007\n"Two\nlines; NA",1e3\n'
ROWS = [{"Question": 'Café, or "tea"?', "answer": "007"}, {"Question": "Two\nlines; NA", "answer": "1e3"}]
SEMICOLONS = 'Question;answer\n"Café, or ""tea""?";007\n"Two\nlines; NA";1e3\n'
TABS = 'Question\tanswer\nCafé, or "tea"?\t007\n"Two\nlines; NA"\t1e3\n'
SAVED = {
    "clean": ("a.csv", CLEAN, 2),
    "excel": ("a.csv", CLEAN.replace("\n", "\r\n").replace("Two\r", "Two").encode("utf-8-sig"), 2),
    "unicode text": ("a.tsv", TABS.encode("utf-16"), 2),
    "tabs": ("a.csv", TABS, 2),
    "gzip": ("a.csv.gz", gzip.compress(CLEAN.encode()), 2),
    "semicolons": ("a.csv", SEMICOLONS, 2),
    "sep line": ("a.csv", "sep=;\n" + SEMICOLONS, 3),
    "title": ("a.csv", "Sums, March;\n;\n" + SEMICOLONS, 4),
    "blank rows": ("a.csv", "\n" + CLEAN.replace("007\n", "007\n  \n,\n") + ",\n\n", 3),
    "spaces": ("a.csv", 'Question , answer\n"Café, or ""tea""?", 007\n"Two\nlines; NA", "1e3"', 2),
    "empty column": ("a.csv", CLEAN.replace("r\n", "r,\n").replace("7\n", "7,\n").replace("3\n", "3,\n"), 2),
}
VERL = {
    "data_source": "openai/gsm8k",
    "prompt": [{"role": "user", "content": "6 * 7?"}],
    "reward_model": {"style": "rule", "ground_truth": "42"},
    "extra_info": {"index": 0, "tags": ["easy", "sums"]},
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_gives_the_same_text_however_it_was_saved(way):
    name, content, line = SAVED[way]
    rows, notices = read(name, content)
    assert [row.columns for row in rows] == ROWS
    assert rows[0].where == f"{name}, line {line}"
    skipped = [f"a.csv: line {line - 1} is the header, so the text above it is not read."]
    assert notices == (skipped if way in ("title", "sep line") else [])


def test_a_table_from_a_western_windows_is_read_with_a_notice_that_shows_the_result():
    rows, (notice,) = read("a.csv", (CLEAN + "“5 € ÷ 2”,½\n").encode("cp1252"))
    assert [row.columns for row in rows] == [*ROWS, {"Question": "“5 € ÷ 2”", "answer": "½"}]
    assert notice.startswith("a.csv, line 2 is not UTF-8") and "Café" in notice


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('question,answer\n"a\nb",1\nOne, two?,3', "line 4: the row has 3 cells, and the header has 2.* a comma"),
        ("question;answer\nHalf a\nrow;1", "line 2: the row has 1 cells.* a semicolon"),
        ('question,answer\na,1\n"b,2\nc,3\n', "line 3: a cell starts with a double quote"),
        ("question,answer,answer\na,1,2", "line 1: the header has the column answer twice"),
        ("question,answer\na,1\nquestion,answer\nb,2", "line 3 repeats the header"),
        ("kind,text\nquestion,Why?\nremark,Fine", "line 2 looks like the header, but so does the line above"),
        ("prompt\n\"[{'role': 'user', 'content': 'a'}]\"", "line 2: prompt must be a list of turns.* as JSON"),
        ("question,answer\n二加二?,1".encode("gbk"), "line 2: the file is not UTF-8 text.* CSV UTF-8"),
        ("question,answer\n,\n", "has no rows"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_line(content, message):
    with pytest.raises(UserError, match=f"a.csv.*{message}"):
        read("a.csv", content)


def test_spaces_an_index_and_a_row_of_totals_are_kept_and_a_chat_is_json():
    chat = '"[{""role"": ""user"", ""content"": ""hi""}]"'
    rows, [notice] = read("a.csv", f",prompt\n0,  return \n1,[1] is a list\n2,{chat}\nTotal,3\n")
    assert [conversation(row, None)[0]["content"] for row in rows] == ["  return ", "[1] is a list", "hi", "3"]
    assert rows[0].columns["column 1"] == "0"
    assert notice.startswith("a.csv, line 5 starts with 'Total'")


def test_a_decimal_comma_is_kept_and_noticed_once():
    rows, [notice] = read("a.csv", "question;answer\nOne?;1\nHalf?;0,5\nMore?;1.234,5")
    assert [row.columns["answer"] for row in rows] == ["1", "0,5", "1.234,5"]
    assert notice.startswith("a.csv, line 3: 0,5 stays text")


def test_verls_parquet_is_read_and_scored_as_it_is(capsys):
    write_table(pa.Table.from_pylist([VERL | {"completion": rf"\boxed{{{said}}}"} for said in (42, 41)]), "a.parquet")
    (first, _), _ = read("a.parquet")
    assert (first.columns, first.where) == (VERL | {"completion": r"\boxed{42}"}, "a.parquet, row 0")
    assert list(conversation(first, None)) == VERL["prompt"]
    for more, rewards in (([], [1, 0]), (["--columns", '{"extra_info.index": "solution"}'], [0, 0])):
        assert main(["score", "a.parquet", "--reward_funcs", "accuracy", *more]) == 0
        assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == rewards


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", "version 1\noid sha256:0", "can't be read as Parquet"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "not a complete gzip file"),
        ("a.csv.gz", CLEAN, "not a complete gzip file"),
    ],
    ids=["pointer", "cut", "unpacked"],
)
def test_a_download_that_went_wrong_is_refused(name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, content)


def test_a_title_that_is_a_columns_name_is_not_the_header():
    [row], [notice] = read("a.csv", "Problem,,\nquestion,answer,id\nWhy?,1,007\n")
    assert row.columns == {"question": "Why?", "answer": "1", "id": "007"} and "line 2 is the header" in notice


def test_stray_quotes_that_join_the_lines_of_a_tsv_get_a_notice():
    _, [notice] = read("a.tsv", 'question\tanswer\n"Two\nlines"\t0\n"Open\t1\nIs it 5"\t2\n')
    assert notice.startswith("a.tsv, line 4: quotes join several full lines")


def test_columns_are_renamed_and_nested_values_are_copied():
    names = {"reward_model.ground_truth": "solution", "extra_info.tags.-1": "tag", "Data_Source": "set", "a.b": "c"}
    [row], notices = read("a.jsonl", json.dumps(VERL | {"a.b": 1, "tag": "old"}), columns=names)
    unmoved = {name: value for name, value in VERL.items() if name != "data_source"}
    assert row.columns == unmoved | {"solution": "42", "tag": "sums", "set": "openai/gsm8k", "c": 1}
    assert notices == [
        "--columns: tag replaces a column of that name with extra_info.tags.-1 (first: a.jsonl, line 1)."
    ]


def test_columns_can_swap_and_can_name_a_header_below_a_title():
    [row], _ = read("a.csv", "Aufgaben\n\nFrage;prompt\nWas?;alt", columns={"Frage": "prompt", "prompt": "Frage"})
    assert row.columns == {"prompt": "Was?", "Frage": "alt"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"reward_model.truth": "solution"}, "no row has reward_model.truth. Did you mean reward_model"),
        ({"data_source": "a", "extra_info.index": "a"}, "line 1: --columns makes both data_source and extra_info"),
    ],
)
def test_a_mistake_in_columns_is_refused(names, message):
    with pytest.raises(UserError, match=message):
        read("a.jsonl", json.dumps(VERL), columns=names)

import gzip
import json
from collections import Counter

import pytest

from hybrid_grpo.config.inputs import DataSettings
from hybrid_grpo.data.dataset import VALIDATION_SPLITS
from hybrid_grpo.data.load import DatasetReader, DatasetSpec
from hybrid_grpo.errors import UserError

TWO_ROWS = '{"q": "caf\u00e9\u2028x", "a": 4}\n{"q": "b", "a": "1/2"}\n'


def read_rows(text, **flags):
    return [row for _, row in DatasetReader(DataSettings(**flags)).read(DatasetSpec.parse("--dataset", text)).rows]


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (TWO_ROWS.encode(), [1, 2]),
        (TWO_ROWS.encode("utf-8-sig"), [1, 2]),
        (TWO_ROWS.encode("utf-16"), [1, 2]),
        (TWO_ROWS.encode("utf-16-le"), [1, 2]),
        ('{\n "q": "caf\u00e9\u2028x",\n "a": 4\n}\n{\n "q": "b", "a": "1/2"\n}\n'.encode(), [1, 5]),
        (TWO_ROWS.replace("\n", "\r\n").encode(), [1, 2]),
        (("\n" + TWO_ROWS.replace("\n", "\n  \n")).encode(), [2, 4]),
        ('\n[\n {"q": "caf\u00e9\u2028x",\n  "a": 4},\n {"q": "b", "a": "1/2"}\n]'.encode(), [3, 5]),
    ],
    ids=["plain", "bom", "utf-16", "unmarked utf-16", "indented", "crlf", "blank lines", "array"],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, content, lines):
    (tmp_path / "a.jsonl").write_bytes(content)
    (tmp_path / "a.JSONL.gz").write_bytes(gzip.compress(content))
    rows = read_rows("a.jsonl")
    assert [row.columns for row in read_rows("a.JSONL.gz")] == [row.columns for row in rows]
    assert [row.columns for row in rows] == [{"q": "caf\u00e9\u2028x", "a": 4}, {"q": "b", "a": "1/2"}]
    assert [row.where for row in rows] == [f"a.jsonl, line {line}" for line in lines]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"q": 1}\n\n{"q": \n', "a.jsonl, line 3: invalid JSON"),
        (b'[\n{"q": 1},\n{q: 2}]', "a.jsonl, line 3: invalid JSON"),
        (b'{"q": "caf\xc3\xa9"}\n{"q": "caf\xe9"}', "a.jsonl, line 2: the file is not UTF-8"),
        (b'{"q": "caf\xe9"}\n{"q": "caf\xc3\xa9"}', "a.jsonl, line 2: the file is not UTF-8"),
        (b'{"q": 1}\n\0\0', "line 2: found a zero byte"),
        (b'{"q": 1}\n"text"', "line 2: a row must be a JSON object"),
        (b'{"q": 1}\n' * 5000 + b'{"q": "\x81"}', "line 5001: .*iconv"),
        (b'[{"q": 1}\n{"q": 2}]', "line 2: invalid JSON"),
        (b'[{"q": 1}]\n[{"q": 2}]', "line 2: invalid JSON"),
        (b'[{"q": 1},\n{"q": 2}', "line 2: invalid JSON"),
        (b'{"q": ' + b"1" * 5000 + b"}", "line 1: a number has too many digits"),
        (b"\n", "has no rows"),
        (b"[ ]", "has no rows"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_broken_file_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_rows("a.jsonl")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("trian.jsonl", r"no such file or folder .* Did you mean train.jsonl\?"),
        ("data/train.jsonl", "no such file or folder"),
        ("./data", "no such file or folder"),
        ("table.xlsx", "Convert it to a .jsonl file"),
        ("x" * 300 + "/a.jsonl", "no such file or folder"),
        ("train.jsonl#5", "has no rows"),
        ("train.jsonl#five", "a number of rows over 0 must follow the #"),
        ("train.jsonl#0", "a number of rows over 0"),
        ("trian.jsonl#5", r"Did you mean train.jsonl\?"),
        ("train.jsonl@test", "a file has no subsets or splits"),
        ("ms::org/set", "ModelScope is not read"),
        ("", "empty value"),
        ("nobody/set-v0.1:main", "nobody/set-v0.1:main: .* did not load from the Hugging Face hub"),
    ],
)
def test_a_source_that_cannot_be_read_says_why(tmp_path, spec, message):
    (tmp_path / "train.jsonl").touch()
    (tmp_path / "table.xlsx").touch()
    with pytest.raises(UserError, match=message):
        read_rows(spec)


def test_a_count_draws_rows_by_the_data_seed_and_repeats_none_before_all_are_drawn(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(100)))

    def drawn(count, **flags):
        return [row.columns["n"] for row in read_rows(f"a.jsonl#{count}", **flags)]

    assert len(set(drawn(10))) == 10
    assert drawn(10) == drawn(10) != drawn(10, data_seed=1)
    assert set(drawn(10)) < set(drawn(30)) != set(range(30))
    assert Counter(Counter(drawn(230)).values()) == {2: 70, 3: 30}


def test_a_file_may_have_the_signs_of_a_spec_in_its_name(tmp_path):
    (tmp_path / "a:b@c#1.jsonl").write_text(TWO_ROWS)
    assert [len(read_rows(name)) for name in ("a:b@c#1.jsonl", "a:b@c#1.jsonl#1")] == [2, 1]


def test_a_dataset_gives_the_named_subsets_and_split(tmp_path):
    folder = tmp_path / "sums"
    folder.mkdir()
    card = "---\nconfigs:\n"
    for subset in ("easy", "hard"):
        card += f"- config_name: {subset}\n  data_files:\n"
        for split in ("test", "train"):
            card += f"  - split: {split}\n    path: {subset}-{split}.jsonl\n"
            (folder / f"{subset}-{split}.jsonl").write_text(f'{{"q": "{subset} {split}"}}\n')
    (folder / "README.md").write_text(card + "---\n")

    [row] = read_rows("sums:hard")
    assert (row.columns, row.where) == ({"q": "hard train"}, f"{folder}/hard-train.jsonl, line 1")
    assert [row.columns["q"] for row in read_rows("hf::sums:easy/hard@test#2")] == ["easy test", "hard test"]
    held = DatasetReader(DataSettings()).read(DatasetSpec.parse("--val_dataset", "sums:easy"), VALIDATION_SPLITS)
    assert (held.split, next(held.rows)[1].columns) == ("test", {"q": "easy test"})
    with pytest.raises(UserError, match=r"has no dev split. Add @ and one of: test, train"):
        read_rows("sums:easy@dev")
    with pytest.raises(UserError, match=r"sums:medium.*easy.*hard"):
        read_rows("sums:medium")


def test_golds_of_mixed_types_stay_as_they_are(tmp_path):
    golds = [4, "1/2", None, "007", 4.0, True, "2025-01-31"]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"answer": gold}) + "\n" for gold in golds))
    assert repr([row.columns["answer"] for row in read_rows("a.jsonl")]) == repr(golds)


def test_a_folders_files_are_read_as_they_are_alone_and_one_that_is_left_out_is_named(tmp_path, notices):
    (folder := tmp_path / "sums").mkdir()
    (folder / "train-1.csv").write_text("Sums\n\nquestion;answer\nBond?;007\n")
    (folder / "train-2.csv").write_text("question,answer\nNothing?,None\n")
    (folder / "more.csv").write_text("question,answer\nOne?,1\n")
    reader = DatasetReader(DataSettings())
    rows = reader.read(DatasetSpec.parse("--dataset", "sums")).rows
    assert [(index, row.columns["answer"]) for index, row in rows] == [(0, "007"), (1, "None")]
    assert "more.csv is in none of the folder's splits" in notices[0]


def test_folders_of_parquet_and_of_save_to_disk_are_read(tmp_path):
    import datasets

    table = datasets.Dataset.from_list([{"q": "a"}, {"q": "b"}])
    table.to_parquet(tmp_path / "parquet/data/train-00000-of-00001.parquet")
    table.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(test=table).save_to_disk(tmp_path / "two")
    for name in ("parquet", "one#2", "two@test"):
        assert [(row.columns["q"], row.where) for row in read_rows(name)] == [
            ("a", f"{name}, row 0"),
            ("b", f"{name}, row 1"),
        ]

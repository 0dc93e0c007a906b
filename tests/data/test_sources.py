from collections import Counter

import huggingface_hub
import pytest

from hybrid_grpo.config.data import DataSettings
from hybrid_grpo.data.sources import DatasetReader
from hybrid_grpo.data.spec import DatasetSpec
from hybrid_grpo.data.splits import VALIDATION_SPLITS
from hybrid_grpo.runtime.errors import UserError

TWO_ROWS = '{"q": "caf\u00e9\u2028x", "a": 4}\n{"q": "b", "a": "1/2"}\n'


def read_rows(text, **flags):
    return [row for _, row in DatasetReader(DataSettings(**flags)).read(DatasetSpec.parse("--dataset", text)).rows]


@pytest.fixture(autouse=True)
def offline_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (TWO_ROWS.encode(), [1, 2]),
        (TWO_ROWS.encode("utf-8-sig"), [1, 2]),
        (TWO_ROWS.encode("utf-16"), [1, 2]),
        (TWO_ROWS.replace("\n", "\r\n").encode(), [1, 2]),
        (("\n" + TWO_ROWS.replace("\n", "\n  \n")).encode(), [2, 4]),
        ('\n[\n {"q": "caf\u00e9\u2028x",\n  "a": 4},\n {"q": "b", "a": "1/2"}\n]'.encode(), [3, 5]),
    ],
    ids=["plain", "bom", "utf-16", "crlf", "blank lines", "array"],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, content, lines):
    (tmp_path / "a.jsonl").write_bytes(content)
    rows = read_rows("a.jsonl")
    assert [row.columns for row in rows] == [{"q": "caf\u00e9\u2028x", "a": 4}, {"q": "b", "a": "1/2"}]
    assert [row.where for row in rows] == [f"a.jsonl, line {line}" for line in lines]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"q": 1}\n\n{"q": \n', "a.jsonl, line 3: invalid JSON"),
        (b'[\n{"q": 1},\n{q: 2}]', "a.jsonl, line 3: invalid JSON"),
        (b'{"q": 1}\n{"q": "caf\xe9"}', "a.jsonl, line 2: this is not UTF-8"),
        (b'{"q": 1}\n\0\0', "line 2: found a zero byte"),
        (b'{"q": 1}\n"text"', "line 2: a row must be a JSON object"),
        (b"\n", "has no rows"),
    ],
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

import json

import pytest

from hybrid_grpo.config.algorithm import EvaluationSettings
from hybrid_grpo.config.inputs import DataSettings
from hybrid_grpo.data.dataset import PromptMaker, digests, load_splits
from hybrid_grpo.data.load import DatasetReader
from hybrid_grpo.errors import UserError
from tests.support.tiny import tiny_tokenizer


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, size in {"big": 100, "small": 3, "one": 1}.items():
        (tmp_path / f"{name}.jsonl").write_text(
            "".join(json.dumps({"prompt": f"{name} {i}"}) + "\n" for i in range(size))
        )


def load(*dataset, rows=(), data_seed=42, **flags):
    data = DataSettings(dataset=dataset, data_seed=data_seed)
    return load_splits(
        PromptMaker(data, tiny_tokenizer(), 100), DatasetReader(data), EvaluationSettings(**flags), *rows
    )


def texts(prompts):
    return [prompt.columns["prompt"] for prompt in prompts]


def test_each_dataset_gives_its_share_and_at_least_one_row():
    split = load("big.jsonl", "small.jsonl", split_dataset_ratio=0.29)
    assert [prompt.dataset for prompt in split.validation] == ["big.jsonl"] * 29 + ["small.jsonl"]
    assert sorted(texts(split.train + split.validation)) == sorted(texts(load("big.jsonl", "small.jsonl").train))
    assert split.validation != load("big.jsonl", "small.jsonl", split_dataset_ratio=0.29, data_seed=1).validation
    with pytest.raises(UserError, match=r"one\.jsonl has one usable row"):
        load("one.jsonl", split_dataset_ratio=0.5)


def test_no_copy_of_a_held_out_row_is_trained_on():
    split = load("small.jsonl#30", split_dataset_ratio=0.1)
    assert (len(split.train), len(split.validation)) == (20, 1)
    assert not set(texts(split.train)) & set(texts(split.validation))


def test_a_validation_row_counts_once_and_one_that_is_trained_on_is_reported(notices):
    split = load("small.jsonl#1", val_dataset=("small.jsonl#7",))
    assert texts(split.validation) == ["small 0", "small 1", "small 2"]
    repeats, overlap = notices
    assert "4 repeats" in repeats
    assert overlap.startswith("1 of the 3 validation prompts are trained on too")


def test_a_digest_follows_the_rows_and_not_their_spelling(tmp_path):
    def digest(text):
        (tmp_path / "a.jsonl").write_text(text)
        return digests((prompt.dataset, prompt.row, prompt.columns) for prompt in load("a.jsonl", "one.jsonl").train)

    first = digest('{"prompt": "a", "answer": 1}')
    assert first == digest('\n[{"answer":1,"prompt":"\\u0061"}]')
    changed = digest('{"prompt": "a", "answer": 2}')
    assert [name for name in first if first[name] != changed[name]] == ["a.jsonl"]


def test_rows_in_memory_give_the_prompts_that_a_file_gives():
    datasets = pytest.importorskip("datasets")
    rows = [{"prompt": f"small {i}"} for i in range(3)]
    split = load(rows=(datasets.Dataset.from_list(rows), rows[:1]))
    assert [prompt.ids for prompt in split.train] == [prompt.ids for prompt in load("small.jsonl").train]
    assert [(prompt.dataset, prompt.where) for prompt in split.validation] == [("eval_dataset", "eval_dataset, row 0")]
    with pytest.raises(UserError, match="train_dataset, row 0 is 'train', not a dict of columns"):
        load(rows=(datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),))

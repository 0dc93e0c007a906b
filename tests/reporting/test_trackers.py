"""What the trackers get is read back from their own files. wandb runs offline."""

import json

import pytest

from hybrid_grpo.config.settings import OutputSettings
from hybrid_grpo.reporting.trackers import Trackers
from tests.support.command import hybrid_grpo, read_lines, train, train_words
from tests.support.ranks import in_fresh_process
from tests.support.tiny import write_tiny_model


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    pytest.importorskip("wandb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_X_DISABLE_STATS", "true")
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp(name)))
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def run(offline, model, tmp_path_factory):
    flags = {"report_to": ["tensorboard", "wandb"], "run_name": "trial", "logging_steps": 2, "eval_steps": 2}
    return train(model, tmp_path_factory.mktemp("run"), ranks=2, **flags)


def logged(run):
    lines = read_lines(run / "logging.jsonl")
    return {(line["step"], name): value for line in lines for name, value in line.items() if name != "step"}


def tensorboard_events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder / "runs")).Reload()


def wandb_records(path, kind):
    from wandb.proto.wandb_internal_pb2 import Record

    # LevelDB's log format: a header of 7 bytes, and chunks that each fit a block of 32 KiB.
    data, at, whole = path.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        size, part = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if part in (1, 4):  # a whole record, or its last part
            record, whole = Record.FromString(whole), b""
            if record.HasField(kind):
                yield getattr(record, kind)


def test_tensorboard_gets_every_logged_value_and_some_completions(run):
    events = tensorboard_events(run)
    values = {(event.step, name): event.value for name in events.Tags()["scalars"] for event in events.Scalars(name)}
    assert values == pytest.approx(logged(run))
    [text] = [event for event in events.Tensors("completions/0/text_summary") if event.step == 2]
    first = next(line for line in read_lines(run / "completions.jsonl") if line["step"] == 2)
    assert first["completion"].replace("\n", "\n    ") in text.tensor_proto.string_val[0].decode()


def test_wandb_gets_the_settings_every_logged_value_and_the_completions(run):
    [path] = run.glob("wandb/offline-run-*/*.wandb")
    start = next(wandb_records(path, "run"))
    assert (start.display_name, start.run_id) == ("trial", (run / "wandb_run_id").read_text().strip())
    assert {item.key: item.value_json for item in start.config.update}["num_generations"] == "4"
    values = {}
    for record in wandb_records(path, "history"):
        line = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.item}
        values |= {(line["step"], name): value for name, value in line.items()}
    assert {key: values[key] for key in logged(run)} == logged(run)
    table = json.loads((path.parent / "files" / values[2, "completions/path"]).read_text())
    assert [row[table["columns"].index("completion")] for row in table["data"]] == [
        line["completion"] for line in read_lines(run / "completions.jsonl") if line["step"] == 2
    ]


def log_steps(folder, steps, value, names=("tensorboard", "wandb")):
    trackers = Trackers(folder, OutputSettings(report_to=names), {"beta": 0.5}, steps[0] - 1)
    for step in steps:
        (folder / "logging.jsonl").touch()
        trackers.log(step, {"reward": value})
        trackers.log_completions(step, [{"completion": f"text {step}", "reward": None}])
    trackers.close(in_a_hurry=False)
    assert trackers.take_warnings() == []


def test_a_second_start_in_a_folder_continues_the_trackers_run(offline, tmp_path):
    in_fresh_process(log_steps, tmp_path, [1, 2, 3], 0.25)
    in_fresh_process(log_steps, tmp_path, [3, 4], 0.5)
    points = [(event.step, event.value) for event in tensorboard_events(tmp_path).Scalars("reward")]
    assert points == [(1, 0.25), (2, 0.25), (3, 0.5), (4, 0.5)]
    ids = [next(wandb_records(path, "run")).run_id for path in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert ids == [(tmp_path / "wandb_run_id").read_text().strip()] * 2


def test_a_tracker_that_cannot_start_is_a_mistake_and_none_writes_nothing(offline, model, tmp_path):
    outcome = hybrid_grpo(train_words(model, tmp_path, report_to="wandb"), WANDB_PROJECT="a/b", NPROC_PER_NODE="2")
    assert (outcome.status, outcome.output.count("--report_to wandb did not start")) == (2, 1), outcome.output
    assert not (train(model, tmp_path, report_to="none", max_steps=1) / "runs").exists()

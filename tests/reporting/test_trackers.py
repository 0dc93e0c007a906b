"""What the trackers get is read back from their own files. All of them run offline."""

import json
import struct
import sys
import time
from importlib.util import find_spec

import pytest

from hybrid_grpo.config.settings import OutputSettings
from hybrid_grpo.errors import collect_notices
from hybrid_grpo.reporting import trackers as module
from hybrid_grpo.reporting.trackers import Trackers, check_installed
from tests.support.command import hybrid_grpo, read_lines, train, train_words
from tests.support.hub_mirror import hub_mirror
from tests.support.ranks import in_fresh_process
from tests.support.tiny import write_tiny_model
from tests.support.trackers import offline_variables, wandb_core


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    pytest.importorskip("wandb")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL"):
            patch.delenv(name, raising=False)
        for name, value in offline_variables(tmp_path_factory.mktemp("trackers")).items():
            patch.setenv(name, value)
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


BREAKING = """
import os, signal, time
from tests.support.trackers import wandb_core

def checksum(completion_ids, trainer_state):
    if trainer_state.global_step == 1 and (core := wandb_core()):
        core.kill()
    if trainer_state.global_step == 3 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGTERM)
    return [sum(ids) % 11 / 11 for ids in completion_ids]
"""


def test_broken_trackers_are_warnings_and_a_stop_still_saves(offline, model, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(BREAKING)
    (run := tmp_path / "run").mkdir()
    (run / "runs").write_text("a file, where TensorBoard wants a folder")
    flags = {"report_to": ["tensorboard", "wandb"], "max_steps": 9, "save_steps": 9, "external_plugins": plugin}
    outcome = hybrid_grpo(train_words(model, tmp_path, **flags), NPROC_PER_NODE="2")
    assert outcome.status == 75 and "Traceback" not in outcome.output, outcome.output
    last = read_lines(run / "logging.jsonl")[-1]["step"]
    assert last >= 3 and (run / f"checkpoint-{last}/training_state").is_dir()
    warnings = [line["text"] for line in read_lines(run / "warnings.jsonl") if line["topic"] == "tracker"]
    assert sorted(text.split()[1] for text in warnings) == ["tensorboard", "wandb"], outcome.output
    assert [outcome.output.count(text) for text in warnings] == [1, 1]


def test_tensorboard_goes_on_after_a_failed_write(tmp_path):
    tracker = module.TensorBoard(tmp_path, OutputSettings(), {}, 0)
    tracker.log(1, {"reward": 0.25})
    [file] = (tmp_path / "runs").iterdir()
    file.rename(tmp_path / "kept")
    file.symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        tracker.log(2, {"reward": 0.5})
    (tmp_path / "kept").replace(file)
    tracker.log(3, {"reward": 0.75})
    assert [event.step for event in tensorboard_events(tmp_path).Scalars("reward")] == [1, 3]


def log_to_a_frozen_wandb(folder):
    module.STUCK_SECONDS = module.HURRIED_SECONDS = 0.5
    trackers = Trackers(folder, OutputSettings(report_to=("wandb",)), {}, 0)
    (core := wandb_core()).suspend()
    try:
        metrics = {f"{number:01000}": 0.5 for number in range(1000)}  # more than its socket holds
        while not (warnings := trackers.take_warnings()):
            trackers.log(1, metrics)
            time.sleep(0.1)
        trackers.close(in_a_hurry=True)
        return warnings
    finally:
        core.kill()


@pytest.mark.timeout(200)
def test_a_tracker_that_hangs_holds_up_neither_a_step_nor_the_end(offline, tmp_path):
    [warning] = in_fresh_process(log_to_a_frozen_wandb, tmp_path)
    assert "wandb has not answered" in warning


def test_wandb_being_down_exits_with_75_and_a_refused_key_with_2(offline, model, tmp_path):
    variables = {"WANDB_MODE": "online", "WANDB_API_KEY": "a" * 40, "WANDB_INIT_TIMEOUT": "1", "no_proxy": "*"}
    with hub_mirror(tmp_path) as server:
        variables |= {"WANDB_BASE_URL": server.url, "NPROC_PER_NODE": "2"}
        for server.outage, status in [(503, 75), (401, 2)]:
            outcome = hybrid_grpo(train_words(model, tmp_path, report_to="wandb"), **variables)
            assert (outcome.status, outcome.output.count("wandb did not start")) == (status, 1), outcome.output


def test_a_tracker_that_is_not_installed_is_a_notice(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "swanlab", None)
    settings = OutputSettings(report_to=("swanlab", "tensorboard"))
    with collect_notices() as notices:
        check_installed(settings)
    assert len(notices) == 1 and "pip install swanlab" in notices[0]
    log_steps(tmp_path, [1], 0.5, settings.report_to)
    assert [event.value for event in tensorboard_events(tmp_path).Scalars("reward")] == [0.5]


def trackio_history():
    from trackio.sqlite_storage import SQLiteStorage

    return [SQLiteStorage.get_logs("hybrid-grpo", name) for name in SQLiteStorage.get_runs("hybrid-grpo")]


@pytest.mark.skipif(not find_spec("trackio"), reason="needs the trackio extra")
def test_trackio_gets_metrics_and_completions_and_continues_its_run(offline, tmp_path):
    in_fresh_process(log_steps, tmp_path, [1, 2], 0.25, ("trackio",))
    in_fresh_process(log_steps, tmp_path, [3], 0.5, ("trackio",))
    [lines] = in_fresh_process(trackio_history)
    assert [(line["step"], line["reward"]) for line in lines if "reward" in line] == [(1, 0.25), (2, 0.25), (3, 0.5)]
    assert "text 3" in json.dumps(lines)


@pytest.mark.skipif(not find_spec("swanlab"), reason="needs the swanlab extra")
def test_swanlab_gets_metrics_and_completions_and_continues_its_run(offline, tmp_path):
    in_fresh_process(log_steps, tmp_path, [1, 2], 0.3125, ("swanlab",))
    in_fresh_process(log_steps, tmp_path, [3], 0.8125, ("swanlab",))
    first, second = sorted(tmp_path.glob("swanlog/*/*.swanlab"))
    run_id = (tmp_path / "swanlab_run_id").read_text().strip()
    for path, value in [(first, 0.3125), (second, 0.8125)]:
        assert run_id in path.name and struct.pack("<d", value) in path.read_bytes()  # as protobuf stores it
    assert any("text 3" in path.read_text() for path in second.parent.glob("media/text/*"))

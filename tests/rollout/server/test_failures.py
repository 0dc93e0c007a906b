"""A server or a trainer that is late, frozen or killed, and the key."""

import signal
import socket
import time
from contextlib import contextmanager

import psutil
import pytest

from hybrid_grpo.errors import CollectiveError, UserError
from hybrid_grpo.rollout.server.protocol import PREFIX
from tests.rollout.server.client import buckets_of, holding, requests
from tests.support.command import hybrid_grpo, read_lines, train, train_words
from tests.support.replay import assert_replays
from tests.support.server import Command, runs, serving, until
from tests.support.tiny import write_tiny_model

KEY = "0ur-0wn-key"
BEARER = {"Authorization": f"Bearer {KEY}"}
SLOW_PUSH = {"sync_bucket_mb": 0.1}  # dozens of buckets, so that an update lasts long enough to be cut short
ENDLESS = {"max_steps": 500, "save_steps": 500, "resume_from_checkpoint": "auto"}
SMALL_CACHE = ("--vllm_kv_cache_gb", 0.0004)  # about 270 tokens, so vLLM also lowers the longest sequence
ROUTES = [
    *("/", "/docs", "/openapi.json", "/metrics", "/version", "/health_generate", "/health/", "/ping", "/invocations"),
    *("/v1/models", "/v1/completions", "/inference/v1/generate", "/tokenize", "/collective_rpc", "/resume"),
    *(f"{PREFIX}/{name}" for name in ("hello", "heartbeat", "goodbye", "submit", "collect", "store", "update_weights")),
    *(f"{PREFIX}/{name}" for name in ("init_weight_transfer_engine", "start_weight_update", "finish_weight_update")),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), seed=3)


@contextmanager
def training(model, folder, ranks=1, **flags):
    log = folder / f"trainer-{time.monotonic_ns()}.log"
    trainer = Command.start(train_words(model, folder, **flags), log, NPROC_PER_NODE=str(ranks), VLLM_API_KEY=KEY)
    try:
        yield trainer
    finally:
        trainer.end()


def steps_done(folder):
    log = folder / "run" / "logging.jsonl"
    return log.read_text().count('"loss"') if log.exists() else 0


def freeze_amid_an_update(trainer, server):
    while True:
        until(lambda: server.completes(**BEARER) == 503)
        time.sleep(0.2)
        trainer.signal_all(signal.SIGSTOP)
        time.sleep(0.5)
        if server.completes(**BEARER) == 503:
            return
        trainer.signal_all(signal.SIGCONT)


def assert_saves_and_ends(trainer, folder, record):
    """Within a minute from now."""
    since = time.monotonic()
    trainer.process.join(60)
    record("seconds to end", round(time.monotonic() - since, 1))
    assert trainer.process.exitcode == 2, trainer.output
    assert trainer.output.count("error: Lost the rollout server at 127.0.0.1") == 1, trainer.output
    assert "Traceback" not in trainer.output
    assert (folder / "run" / f"checkpoint-{steps_done(folder)}" / "training_state").is_dir()


def test_a_server_that_never_comes_is_waited_for_until_the_time_limit(model, tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        flags = {"vllm_mode": "server", "vllm_server_port": silent.getsockname()[1], "vllm_server_timeout": 1}
        outcome = hybrid_grpo(train_words(model, tmp_path, **flags))
    assert outcome.status == 2
    assert "Waiting up to 1 seconds" in outcome.output and "No rollout server answered" in outcome.output


def test_a_trainer_that_is_killed_amid_an_update_leaves_a_server_that_the_next_can_use(servers, model, tmp_path):
    server = servers(2)
    with training(model, tmp_path, **server.flags, **SLOW_PUSH, **ENDLESS) as trainer:
        until(lambda: steps_done(tmp_path))
        freeze_amid_an_update(trainer, server)
    assert server.completes() == 503
    assert_replays(train(model, tmp_path / "next", max_steps=2, tuner_type="lora", **server.flags))
    assert server.completes() == 200


def test_a_broadcast_to_frozen_workers_fails_within_a_minute_and_the_server_recovers(servers, model, record_property):
    server, buckets = servers(2), buckets_of(model)

    def freezing():
        yield from buckets[:2]
        for worker in server.command.family()[1:]:
            worker.suspend()
        yield from buckets[2:]

    with holding(server) as client:
        since = time.monotonic()
        try:
            with pytest.raises(CollectiveError, match="Lost the rollout server"):
                client.sender.push(freezing(), 0)
        finally:
            server.command.signal_all(signal.SIGCONT)
        record_property("seconds to fail", seconds := time.monotonic() - since)
        assert seconds < 60
    with holding(server) as client:
        client.sender.push(buckets, 0)
        assert len(client.sample(requests(2, 2))) == 2


def test_a_server_that_dies_in_an_async_run_with_evaluations_costs_no_step(model, tmp_path, record_property):
    flags = {"async_generate": True, "val_dataset": tmp_path / "prompts.jsonl", "eval_steps": 1, **ENDLESS}
    flags |= {"num_generations_eval": 1, "max_completion_length": 30}
    with (
        serving(model, tmp_path, VLLM_API_KEY=KEY) as server,
        training(model, tmp_path, 2, **server.flags, **flags) as trainer,
    ):
        until(lambda: steps_done(tmp_path) >= 2)
        until(lambda: server.completes(**BEARER) == 200)
        server.command.end()
        assert_saves_and_ends(trainer, tmp_path, record_property)


def test_one_run_outlives_a_late_a_frozen_and_a_killed_server_behind_a_key(model, tmp_path, record_property):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        flags = {"ranks": 2, "vllm_mode": "server", "vllm_server_port": port, **ENDLESS}
        with training(model, tmp_path, **flags) as early:
            early.wait_for("Waiting up to 900 seconds for the server")
            held.close()
            with serving(model, tmp_path, port=port, flags=["--api_key", KEY, *SMALL_CACHE]) as server:
                until(lambda: steps_done(tmp_path))
                server.command.signal_all(signal.SIGSTOP)
                assert_saves_and_ends(early, tmp_path, record_property)
                server.command.signal_all(signal.SIGCONT)

                check_the_key(server)
                check_a_small_cache(server)
                check_a_frozen_engine(server)

                saved, family = steps_done(tmp_path), server.command.family()
                with training(model, tmp_path, **flags, **SLOW_PUSH) as resumed:
                    until(lambda: steps_done(tmp_path) > saved)
                    freeze_amid_an_update(resumed, server)
                    server.command.process.kill()
                    resumed.signal_all(signal.SIGCONT)
                    assert_saves_and_ends(resumed, tmp_path, record_property)
                server.command.process.join()
                until(lambda: not any(map(runs, family)), 30)

    steps = [line["step"] for line in read_lines(tmp_path / "run" / "logging.jsonl")]
    assert steps == list(range(1, len(steps) + 1))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def check_the_key(server):
    assert server.ask("/health", method="GET").status_code == 200
    for path in ROUTES:
        assert {server.ask(path, method=method).status_code for method in ("GET", "POST", "OPTIONS")} == {401}, path
    assert server.completes(Authorization=f"Bearer {KEY}x") == 401
    for key, fault in ((None, "wants a key"), ("other", "has another key")):
        with pytest.raises(UserError, match=f"{fault}. Set VLLM_API_KEY"), holding(server, key):
            pass


def check_a_small_cache(server):
    with pytest.raises(UserError, match=r"sequences of up to 2\d\d tokens"), holding(server, KEY, max_model_len=512):
        pass
    with holding(server, KEY) as client:
        client.sender.push(buckets_of(server.model), 0)
        assert sum(response.preemptions for response in client.sample(requests(12, 20))) > 0


def check_a_frozen_engine(server):
    """While its HTTP process still answers. Meanwhile, nothing of the server listens beyond loopback."""
    with holding(server, KEY, step_timeout=3) as client:
        client.sender.push(buckets_of(server.model), 0)
        sockets = [found for member in server.command.family() for found in member.net_connections()]
        assert {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        for member in server.command.family()[1:]:
            member.suspend()
        with pytest.raises(UserError, match="vLLM has hung for"):
            client.sample(requests(2, 2))
        server.command.signal_all(signal.SIGCONT)

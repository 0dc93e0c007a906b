"""What is decided or refused before a server starts."""

import json
import socket
from math import prod

import pytest

from hybrid_grpo.cli.main import main
from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.errors import UserError, collect_notices
from hybrid_grpo.planning.defaults import place_sampler, server_gpus
from hybrid_grpo.planning.hardware import GIB, Cluster
from hybrid_grpo.rollout.server.listening import bind, listen
from hybrid_grpo.rollout.server.spawn import visible_devices
from hybrid_grpo.rollout.server.transport import split_into_buckets
from tests.support.tiny import tiny_config


@pytest.fixture
def config(tmp_path):
    tiny_config().save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_an_address_beyond_loopback_is_refused_without_a_key_before_any_socket_exists(
    config, host, monkeypatch, capsys
):
    monkeypatch.setenv("VLLM_API_KEY", "")
    monkeypatch.setattr(socket, "socket", lambda *args: pytest.fail("a socket was made"))
    assert main(["rollout", "--model", config, "--host", host]) == 2
    assert "Set VLLM_API_KEY" in capsys.readouterr().err
    with pytest.raises(UserError, match="would let other machines"):
        bind(host, 0, None)


def test_a_dry_run_shows_loopback_and_no_key(config, capsys):
    assert main(["rollout", "--model", config, "--api_key", "hush", "--use_hf", "--dry_run"]) == 0
    shown = capsys.readouterr()
    assert json.loads(shown.out)["host"] == "127.0.0.1" and "hush" not in shown.out + shown.err


def test_a_port_in_use_is_refused():
    with bind("127.0.0.1", 0, None) as first:
        listen(first)
        with pytest.raises(UserError, match="Give another --host or --port"):
            bind("127.0.0.1", first.getsockname()[1], None)


@pytest.mark.parametrize(
    ("flags", "ranks", "mode", "gpus"),
    [
        ({"vllm_device": "auto"}, 7, "server", [7]),
        ({"vllm_device": "auto", "vllm_tensor_parallel_size": 2}, 5, "server", [5, 6]),
        ({"vllm_device": "cuda:7"}, 4, "server", [7]),
        ({"vllm_device": "cuda:7", "vllm_mode": "server"}, 7, "server", [7]),  # as args.json has it
        ({"vllm_device": "auto"}, 8, "colocate", None),
        ({"vllm_device": "cuda:0"}, 1, "colocate", None),
        ({"vllm_device": "auto", "vllm_tensor_parallel_size": 7}, 7, "colocate", None),
        ({"vllm_device": "auto", "vllm_mode": "colocate"}, 7, "colocate", None),
        ({"vllm_device": "auto", "vllm_mode": "server"}, 7, "server", None),
    ],
)
def test_a_trainer_starts_a_server_on_gpus_that_are_left_over_or_says_why_not(flags, ranks, mode, gpus):
    with collect_notices() as notices:
        placed = place_sampler(SamplerSettings(**flags), Cluster(ranks, ranks, 80 * GIB), visible_gpus=8)
    assert (placed.vllm_mode, placed.vllm_device and list(server_gpus(placed))) == (mode, gpus)
    assert len(notices) == (gpus is None)


@pytest.mark.parametrize(("device", "phrase"), [("cuda:8", "8 are visible"), ("gpu", "can't be"), ("cpu", "Use auto")])
def test_a_device_that_cant_work_is_refused(device, phrase):
    with pytest.raises(UserError, match=phrase):
        place_sampler(SamplerSettings(vllm_device=device), Cluster(7, 7, 80 * GIB), visible_gpus=8)


def test_the_servers_gpus_are_counted_among_the_visible_ones():
    assert (visible_devices(range(2, 4), "4, 5,GPU-a,7"), visible_devices(range(7, 8), None)) == ("GPU-a,7", "7")


def test_a_plan_with_a_server_leaves_the_sampler_off_the_trainers_gpus(config, capsys):
    words = ["plan", "--model", config, "--gpus", "3", "--max_completion_length", "8", "--json", "--vllm_mode"]
    held = {}
    for mode in ("colocate", "server"):
        assert main([*words, mode]) == 0
        phases = json.loads(capsys.readouterr().out)["parts_gib"].values()
        held[mode] = sum(parts["kv_cache"] + parts["sampler_weights"] for parts in phases)
    assert held["server"] == 0 < held["colocate"]


@pytest.mark.parametrize("capacity", [1, 10, 64, 10**6])
def test_buckets_are_bounded_and_hold_every_row_once_in_order(capacity):
    shapes = {"norm": (13,), "embedding": (50, 7), "wide": (3, 40)}
    buckets = split_into_buckets(shapes, capacity)
    rows = [(name, first + row) for bucket in buckets for name, first, count in bucket for row in range(count)]
    assert rows == [(name, row) for name, shape in shapes.items() for row in range(shape[0])]
    for bucket in buckets:
        size = sum(count * prod(shapes[name][1:]) for name, _, count in bucket)
        assert size <= capacity or [count for *_, count in bucket] == [1]

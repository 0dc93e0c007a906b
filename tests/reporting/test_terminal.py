"""What reaches the user's screen, and what goes to the log."""

import fcntl
import logging
import os
import pty
import re
import signal
import struct
import sys
import termios
import time
import warnings
from contextlib import suppress

from hybrid_grpo.reporting.library_logs import redirect_library_logs
from hybrid_grpo.reporting.terminal import Progress, print_line
from tests.support.command import hybrid_grpo, read_lines, train_words
from tests.support.ranks import in_fresh_process
from tests.support.tiny import write_tiny_model

PLUGIN = """
import logging, os, sys, warnings
import torch, transformers

def checksum(completions, trainer_state):
    if trainer_state.global_step == 0:
        print("own stdout")
        print("own stderr", file=sys.stderr)
        os.system("echo own child >&2")
        logging.getLogger("swift").warning("own logging")
        warnings.simplefilter("default", UserWarning)
        warnings.warn("own warning")
        torch.nn.Linear(0, 1)  # torch's Python warns
        transformers.GenerationConfig(do_sample=False, temperature=0.5).validate()  # its logger does
        os.write(2, b"[W1225 17:00:00.0 socket.cpp:1] a note of c10\\n[E1225 17:00:00.0 nccl.cpp:1] an error of c10\\n")
    return [0.5] * len(completions)
"""


def test_a_piped_run_prints_plain_lines_with_its_warnings_and_the_plugins_own_words(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    model = write_tiny_model(tmp_path / "model", num_hidden_layers=1)
    flags = {"max_steps": 10, "save_steps": 10, "logging_steps": 5, "max_completion_length": 2, "global_batch_size": 4}
    outcome = hybrid_grpo(train_words(model, tmp_path, external_plugins=plugin, **flags))
    assert outcome.status == 0, outcome.output
    log = (tmp_path / "run/logs/rank-0.log").read_text()
    for words in ("own stdout", "own stderr", "own child", "own logging", "own warning", "an error of c10"):
        assert words in outcome.output and words not in log
    for words in ("zero-element tensors", "generation flags are not valid", "a note of c10"):
        assert words in log and words not in outcome.output
    assert re.findall(r"^step (\d+)/10  reward 0.5  .* \d\d:\d\d left$", outcome.output, re.M) == ["1", "5", "10"]
    assert "%|" not in outcome.output and "\x1b" not in outcome.output

    lines = read_lines(tmp_path / "run/logging.jsonl")
    assert "grad_norm_max" not in lines[0] and lines[1]["grad_norm_max"] >= lines[1]["grad_norm"]
    stored = read_lines(tmp_path / "run/warnings.jsonl")
    steps = {line["topic"]: line["step"] for line in stored}
    assert (steps["flat_groups"], steps["reward"], "truncated" in steps) == (5, 10, True)
    assert [outcome.output.count(line["text"]) for line in stored] == [1, 1, 1]


def draw_on_a_terminal(log):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    os.dup2(theirs, 2)
    with redirect_library_logs(log):
        progress = Progress(done=1, steps=3)
        for step in (2, 3):
            progress.step_done(metrics := {"reward": step / 4, "loss": 1.0})
            progress.logged(step, metrics)
        print_line("a warning")
        progress.close()
    os.set_blocking(ours, False)
    shown = b""
    with suppress(BlockingIOError):
        while True:
            shown += os.read(ours, 4096)
    return shown.decode()


def test_a_terminal_gets_one_bar_with_the_reward_and_the_time_left(tmp_path):
    lines = [line.rpartition("\r")[2] for line in in_fresh_process(draw_on_a_terminal, tmp_path / "log").split("\r\n")]
    assert lines[0] == "a warning" and lines[2:] == [""]
    assert re.fullmatch(r"step 3/3 \S{20,}, reward 0.75, 00:00 left", lines[1])


def streams_and_hooks():
    return sys.stdout, sys.stderr, os.fstat(2).st_ino, logging.StreamHandler.emit, warnings.showwarning


def script_that_goes_on(folder):
    with (folder / "stderr").open("a") as output:
        os.dup2(output.fileno(), 2)
    before = streams_and_hooks()
    with suppress(ZeroDivisionError), redirect_library_logs(folder / "log"):
        logging.getLogger("script").addHandler(logging.StreamHandler())
        raise ZeroDivisionError
    assert streams_and_hooks() == before
    logging.getLogger("script").warning("logged later")
    os.write(2, b"[W1225 written later\n")
    if not os.fork():
        with redirect_library_logs(folder / "log"):
            os.write(2, b"last words with no newline")
            os.kill(os.getpid(), signal.SIGKILL)
    os.wait()


def test_a_script_keeps_its_streams_and_a_rank_that_dies_its_last_words(tmp_path):
    in_fresh_process(script_that_goes_on, tmp_path)
    deadline = time.monotonic() + 30
    while "last words" not in (shown := (tmp_path / "stderr").read_text()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert shown.endswith("logged later\n[W1225 written later\nlast words with no newline")

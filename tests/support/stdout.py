"""Runs `hybrid-grpo` with its two streams kept apart."""

import json
import os
import sys
from tempfile import TemporaryFile

from hybrid_grpo.cli.main import main
from tests.support.ranks import in_fresh_process


def streams(words, **variables):
    """Stdout and stderr, of a command that must succeed."""
    status, out, err = in_fresh_process(_run, [str(word) for word in words], variables)
    assert status == 0, err
    return out, err


def json_lines(words, **variables):
    return [json.loads(line) for line in streams(words, **variables)[0].splitlines()]


def _run(words, variables):
    os.environ.update(variables)
    with TemporaryFile("a+") as out, TemporaryFile("a+") as err:
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        status = main(words)
        sys.stdout.flush()
        out.seek(0)
        err.seek(0)
        return status, out.read(), err.read()

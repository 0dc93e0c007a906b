import io
import sys
from itertools import count

import pytest
import tqdm.std

from tests.data.reading import read


@pytest.mark.parametrize("terminal", [True, False])
def test_a_slow_file_shows_a_bar_on_a_terminal_alone(monkeypatch, terminal):
    screen, seconds = io.StringIO(), count()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(tqdm.std, "time", lambda: next(seconds))
    read("a.jsonl", '{"prompt": "hi"}\n' * 4)
    assert "a.jsonl:  50%" in screen.getvalue() if terminal else not screen.getvalue()

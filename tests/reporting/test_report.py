import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hybrid_grpo.cli.main import main
from hybrid_grpo.reporting.report import data as groups
from tests.reporting.browser import chromium

RELEASED = Path(__file__).parents[1] / "checkpoint/format_1/full"
SCRIPT = "<script>alert(1)</script>"
MARKUP = '</script><!--<img src="picture.png" onerror="alert(2)">{data} &amp; \u2028 \U0001f600'


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def write_lines(path, lines, tail=""):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines) + tail)


def completion(step, group, text, reward=0.0, advantage=0.0, **others):
    line = {
        "step": step,
        "dataset": MARKUP,
        "row": group,
        "group": group,
        "prompt": f"Ask {MARKUP}",
        "completion": text,
    }
    return line | {"rewards": {MARKUP: reward, "b": None}, "reward": reward, "advantage": advantage, **others}


def report(folder):
    assert main(["report", str(folder)]) == 0
    return folder / "report.html"


def data_of(page):
    return json.loads(re.search(r'id="run">(.*?)</script>', page.read_text())[1])


def assert_quiet_and_offline(tab, page):
    assert tab.complaints == []
    assert [url for url in tab.requests if url != "data:,"] == [page.as_uri()]


@pytest.fixture
def running(tmp_path):
    """Resumed after step 2, with a skipped step, evaluations, an episode, and last lines that are half written."""
    (tmp_path / "args.json").write_text(json.dumps({"model": SCRIPT, "max_steps": 9, "system": MARKUP}))
    steps = [
        {"step": step, "reward": step / 8, "kl": 0.0, "entropy": 1 / step, "completions/mean_length": 7}
        | {f"rewards/{MARKUP}/mean": 0.5, "rewards/b/mean": -step, "grad_norm": float("nan") if step == 3 else 1}
        | {"time/sample": 3.0, "time/train": 1.0, "time/step": 4.0}
        for step in (1, 2, 3, 4, 5)
    ]
    evaluations = [{"step": step, "eval_reward": step / 10} for step in (0, 4)]
    write_lines(tmp_path / "logging.jsonl", [evaluations[0], *steps, evaluations[1]], '{"step": 6, "reward": 0.')
    turns = [("user", "Ask"), ("assistant", "A"), ("tool", SCRIPT), ("assistant", "It is 4.")]
    episode = {"messages": [{"role": role, "content": text} for role, text in turns], "loss_mask": [1, 0, 0, 1]}
    lines = [completion(1, 0, MARKUP, 0, -0.7, finish_reason="length"), completion(1, 0, SCRIPT, 1, 0.7)]
    lines += [completion(2, 1, "It is 4.", completion_ids=[5, 6, 7, 8], **episode)]
    write_lines(tmp_path / "completions.jsonl", lines, '{"step": 6, "group": 2, "completion": "<scr')
    row = {"step": 4, "dataset": "held", "row": 0, "prompt": "Why?", "completions": [{"text": "Because", "reward": 1}]}
    write_lines(tmp_path / "eval_completions.jsonl", [row])
    write_lines(tmp_path / "warnings.jsonl", [{"step": 3, "topic": "reward", "text": MARKUP}])
    write_lines(tmp_path / "resumes.jsonl", [{"step": 2}])
    return tmp_path


def test_a_running_jobs_page_shows_markup_as_text_and_asks_for_nothing(tab, running):
    tab.open(page := report(running))
    assert tab.texts(".completion pre") == [SCRIPT, MARKUP]
    assert tab.texts(".completion.good .tag")[:2] == ["reward 1", "advantage +0.7"]
    assert "truncated" in tab.texts(".completion.bad .tag")
    assert (tab.texts(".prompt"), tab.texts(".warning span")) == ([f"Ask {MARKUP}"], [MARKUP])
    assert tab.value("[document.scripts.length, document.images.length]") == [2, 0]
    assert tab.texts(".tile b") == ["5 of 9", "0.125 → 0.625", "0 → 0.4", "4", "1"]
    assert {"Reward", "KL from the reference", "Completion length, tokens", "Entropy"} < {*tab.texts("figcaption")}
    assert tab.texts("section > figure li") == ["sample75%", "train25%"]
    assert "Left out of this page" not in tab.texts("h2")
    assert tab.texts(".charts figure:first-child .resume") == [""]

    tab.point_at(".charts svg")
    assert tab.texts(".charts figure:first-child :is(figcaption span, b)") == ["step 2", "0.25", "–"]  # noqa: RUF001
    tab.point_at("nav button:nth-child(2)", click=True)
    assert (tab.texts(".completion pre"), tab.texts("pre.masked")) == (["A", SCRIPT, "It is 4."], [SCRIPT])
    assert tab.texts(".completion .muted") == ["4 tokens, 2 with no loss"]
    tab.point_at("input", click=True)
    tab.call("Input.insertText", text="BECAUSE")
    assert (tab.texts("nav button span:first-child"), tab.texts(".completion pre")) == (["Eval 4"], ["Because"])

    backgrounds = []
    for scheme in ("light", "dark"):
        tab.use_scheme(scheme)
        backgrounds += [int(re.search(r"\d+", tab.value("getComputedStyle(document.body).backgroundColor"))[0])]
    assert backgrounds[0] > 200 and backgrounds[1] < 50
    assert_quiet_and_offline(tab, page)


def test_the_policy_blocks_what_the_page_did_not_come_with(tab, running):
    page = report(running)
    page.write_text(page.read_text().replace("</body>", f'{SCRIPT}<img src="picture.png"></body>'))
    tab.open(page)
    assert sum("Content Security Policy" in str(complaint) for complaint in tab.complaints) == 2


@pytest.mark.parametrize("names", [["logging.jsonl", "completions.jsonl"], ["logging.jsonl"], []], ids=len)
def test_a_released_versions_run_opens_with_or_without_its_logs(tab, tmp_path, names):
    for name in ["args.json", *names]:
        shutil.copy(RELEASED / name, tmp_path)
    tab.open(page := report(tmp_path))
    assert tab.texts("h1 .tag") == ["finished" if names else "running or stopped"]
    assert len(tab.texts("nav button")) == (4 if "completions.jsonl" in names else 0)
    assert ("--log_completions true" in tab.texts("main")[0]) == ("completions.jsonl" not in names)
    assert_quiet_and_offline(tab, page)


@pytest.mark.parametrize("read_whole", [True, False])
def test_a_huge_run_gives_a_bounded_page_of_whole_groups_that_says_what_it_left_out(tmp_path, monkeypatch, read_whole):
    monkeypatch.setattr(groups, "MAX_FULL_READ_BYTES", 2**40 if read_whole else 2**20)
    text = "start " + "x" * 9000 + " answer"
    write_lines(tmp_path / "completions.jsonl", (completion(index // 3, index // 3, text) for index in range(3000)))
    write_lines(tmp_path / "logging.jsonl", ({"step": step, "reward": step % 2} for step in range(1, 6001)), "\0\n")
    page = report(tmp_path)
    data = data_of(page)
    assert page.stat().st_size < 6.2 * 2**20
    steps = [group["step"] for group in data["groups"]]
    assert (steps[0], steps[-1] > 995, len({*steps})) == (0, True, len(steps))
    assert {len(group["completions"]) for group in data["groups"]} == {3}
    assert re.fullmatch(
        r"start x+\n.* 1,013 characters left out .*\nx+ answer", data["groups"][0]["completions"][0]["parts"][0]["text"]
    )
    assert data["charts"][0]["series"][0]["points"] == [[step, 0.5] for step in range(10, 6001, 10)]
    phrases = ["6,000 steps", f"{len(steps)} groups are shown", "logging.jsonl has lines that can't be read"]
    assert all(phrase in note for phrase, note in zip(phrases, data["notes"], strict=True))


def test_a_wrong_folder_or_output_is_refused_with_the_fix(running, capsys):
    (running / "checkpoint-2").mkdir()
    for words, phrase in [
        ([running / "checkpoint-2"], f"has no logging.jsonl. Did you mean {running}?"),
        ([running / "no/such"], "is no folder. Give the --output_dir"),
        ([running, "--output", running / "no/page.html"], "Name another file with --output"),
        ([running, "--output", running / "logging.jsonl"], "must end in .html"),
    ]:
        assert main(["report", *map(str, words)]) == 2
        assert phrase in capsys.readouterr().err


def test_the_command_imports_no_torch(running):
    code = "import sys; from hybrid_grpo.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code, "report", running], capture_output=True, text=True, check=True)
    assert result.stdout == f"{running / 'report.html'}\n"

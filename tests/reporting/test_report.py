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
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])["runs"][0]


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
        | {f"data_source/{name}/reward": 0.25 for name in ("sums", "a/b")}
        | {"time/sample": 3.0, "time/train": 1.0, "time/step": 4.0}
        for step in (1, 2, 3, 4, 5)
    ]
    evaluations = [{"step": step, "eval_reward": step / 10} for step in (0, 4)]
    write_lines(tmp_path / "logging.jsonl", [evaluations[0], *steps, evaluations[1]], '{"step": 6, "reward": 0.')
    turns = [("user", "Ask"), ("assistant", "A"), ("tool", SCRIPT), ("assistant", "It is 4.")]
    episode = {"messages": [{"role": role, "content": text} for role, text in turns], "loss_mask": [1, 0, 0, 1]}
    episode["messages"][1]["tool_calls"] = [{"type": "function", "function": {"name": "add"}}]
    judged = {"gold": SCRIPT, "data_source": "sums", "reward_outputs": {"judge": {"reason": MARKUP, "votes": [1, 0]}}}
    lines = [completion(1, 0, MARKUP, 0, -0.7, finish_reason="length", **judged), completion(1, 0, SCRIPT, 1, 0.7)]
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
    assert (tab.texts(".gold samp"), tab.texts(".completion.bad .output samp")) == ([SCRIPT], [MARKUP, "[1, 0]"])
    assert tab.texts("[aria-label='Reward by data source'] + .legend li") == ["a/b0.25", "sums0.25"]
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
    assert (tab.texts(".completion pre"), tab.texts("pre.masked")) == (
        ['A\n{"name": "add"}', SCRIPT, "It is 4."],
        [SCRIPT],
    )
    assert tab.texts(".completion .muted") == ["4 tokens, 2 with no loss"]
    tab.point_at(".browser input", click=True)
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
    write_lines(tmp_path / "logging.jsonl", ({"step": step, "reward": step % 2} for step in range(1, 8001)), "\0\n")
    page = report(tmp_path)
    data = data_of(page)
    assert page.stat().st_size < 6.2 * 2**20
    steps = [group["step"] for group in data["groups"]]
    assert (steps[0], steps[-1] > 995, len({*steps})) == (0, True, len(steps))
    assert {len(group["completions"]) for group in data["groups"]} == {3}
    assert re.fullmatch(
        r"start x+\n.* 1,013 characters left out .*\nx+ answer", data["groups"][0]["completions"][0]["parts"][0]["text"]
    )
    assert data["metrics"]["reward"] == [[step, 0.5, 0, 1] for step in range(20, 8001, 20)]
    phrases = ["8,000 steps", f"{len(steps)} groups are shown", "logging.jsonl has lines that can't be read"]
    assert all(phrase in note for phrase, note in zip(phrases, data["notes"], strict=True))


def write_run(folder, steps, reward, saved=(), parent=None, **settings):
    """Evaluates every second step, with a tenth of the training reward."""
    folder.mkdir(parents=True)
    args = {"max_steps": 6, "beta": 0.04, "seed": 1, "output_dir": str(folder)} | settings
    (folder / "args.json").write_text(json.dumps(args))
    lines = [{"step": step, "reward": reward(step), "sync/bytes": 7} for step in steps]
    lines += [{"step": step, "eval_reward": reward(step) / 10} for step in steps if step % 2 == 0]
    write_lines(folder / "logging.jsonl", lines)
    for step in saved:
        (checkpoint := folder / f"checkpoint-{step}").mkdir()
        (checkpoint / "hybrid_grpo.json").write_text(json.dumps({"step": step, "eval_reward": reward(step) / 10}))
    if parent:
        start = {"step": steps[0] - 1, "branch": True, "checkpoint": str(parent / f"checkpoint-{steps[0] - 1}")}
        write_lines(folder / "resumes.jsonl", [start])
    return folder


def test_runs_are_compared_on_one_page_and_each_has_its_own_view(tab, tmp_path, monkeypatch):
    first = write_run(tmp_path / "a/run", range(1, 7), lambda step: 5 - abs(step - 4), saved=[2, 4, 6])
    second = write_run(tmp_path / "b/run", range(1, 5), lambda step: 1, beta=0.1, system=MARKUP)
    branch = write_run(tmp_path / "<b>branch", range(3, 7), lambda step: step + 2, saved=[6], parent=first, beta=0)
    monkeypatch.chdir(tmp_path)
    assert main(["report", *map(str, [first, second, branch, first])]) == 0
    tab.open(page := tmp_path / "comparison.html")

    def legend(title):
        return tab.texts(f'[aria-label="{title}"] + .legend li')

    def points_drawn():
        lines = "[...document.querySelectorAll('[aria-label=Reward] polyline')]"
        return tab.value(f"{lines}.map((line) => line.points.length)")

    assert tab.texts(".results a") == ["a/run", "b/run", "<b>branch"]
    assert tab.texts(".results td small:not(:empty)") == ["checkpoint-4", "checkpoint-6"]
    assert tab.texts(".results tr:nth-child(3) .top") == ["6.5", "0.8", "0.8"]
    assert tab.texts(".differences tbody :is(th, td)") == [
        *("beta", "0.04", "0.1", "0"),
        *("system", "not recorded", MARKUP, "not recorded"),
    ]
    assert (legend("Reward"), points_drawn()) == (["a/run3", "b/run1", "<b>branch8"], [6, 4, 5])

    tab.point_at(".results input", click=True)  # without its parent, the branch shows its own history
    assert (legend("Reward"), points_drawn()) == (["b/run1", "<b>branch8"], [4, 2, 5])
    assert tab.texts(".differences tbody tr:first-child td") == ["0.1", "0"]
    tab.point_at(".toolbar input", click=True)
    tab.call("Input.insertText", text="SYNC")
    assert tab.texts("figcaption") == ["sync/bytes"]

    tab.point_at(".tabs a:last-child", click=True)
    while not tab.texts(".tile"):  # the view follows the address, a moment later
        pass
    assert "branched from run after step 2" in tab.texts("header")[0]
    assert tab.texts(".tile b")[1:4] == ["2 → 8", "0.3 → 0.8", "checkpoint-6"]
    assert tab.value("[document.scripts.length, document.images.length]") == [2, 0]
    assert_quiet_and_offline(tab, page)


def test_a_branch_has_its_ancestors_steps_up_to_each_fork_and_says_if_one_is_gone(tmp_path):
    root = write_run(tmp_path / "root", range(1, 7), lambda step: 1)
    parent = write_run(tmp_path / "parent", range(3, 7), lambda step: 2, parent=root)
    child = write_run(tmp_path / "child", range(5, 7), lambda step: 3, parent=parent)
    assert [value for _, value in data_of(report(child))["metrics"]["reward"]] == [1, 1, 2, 2, 3, 3]
    shutil.rmtree(root)
    data = data_of(report(child))
    assert data["metrics"]["reward"][0] == [3, 2] and "history up to step 2 is missing" in data["notes"][0]


@pytest.mark.parametrize("spike", [{"grad_norm": 500}, {"grad_norm": 101, "grad_norm_max": 500}], ids=len)
def test_a_spike_is_drawn_at_its_height_and_no_tick_label_repeats(tab, tmp_path, spike):
    close = {"entropy": 1.0, "kl": 2e-4, "completions/mean_length": 1000.0, "reward": -0.5}
    lines = [
        {"step": step, "grad_norm": 1 + step % 2} | {key: at * (1 + step % 3 / 1000) for key, at in close.items()}
        for step in range(1, 10_001)
    ]
    lines[6000] |= spike
    write_lines(tmp_path / "logging.jsonl", lines)
    tab.open(report(tmp_path))
    axes = tab.value(
        "[...document.querySelectorAll('svg')].map((plot) => "
        "[...plot.querySelectorAll('[text-anchor=end]')].map((label) => label.textContent))"
    )
    assert len(axes) == 5 and all(len({*labels}) == len(labels) > 2 for labels in axes), axes
    assert axes[-1] == ["1", "10", "100", "1,000"]

    tab.point_at("figure:last-child .scale", click=True)
    plot = "[aria-label='Gradient norm']"
    assert tab.texts(f"{plot} [text-anchor=end]") == ["0", "200", "400", "600"]
    levels, top = tab.value(
        f'[[...document.querySelectorAll("{plot} .grid")].map((line) => line.y1.baseVal.value), '
        f'document.querySelector("{plot} .spike").y2.baseVal.value]'
    )
    assert top == pytest.approx((levels[2] + levels[3]) / 2, abs=0.1)


def test_a_wrong_folder_or_output_is_refused_with_the_fix(running, capsys):
    (running / "checkpoint-2").mkdir()
    for words, phrase in [
        ([running / "checkpoint-2"], f"has no logging.jsonl. Did you mean {running}?"),
        ([running, running / "no/such"], "is no folder. Give the --output_dir"),
        ([running, "--output", running / "no/page.html"], "Name another file with --output"),
        ([running, "--output", running / "logging.jsonl"], "must end in .html"),
    ]:
        assert main(["report", *map(str, words)]) == 2
        assert phrase in capsys.readouterr().err


def test_the_command_imports_no_torch(running):
    code = "import sys; from hybrid_grpo.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code, "report", running], capture_output=True, text=True, check=True)
    assert result.stdout == f"{running / 'report.html'}\n"

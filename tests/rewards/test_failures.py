import pickle
import subprocess
import sys
import threading
import time

import psutil
import pytest

from hybrid_grpo.rewards.base import RewardError
from hybrid_grpo.rewards.manager import RewardStats, RewardWarnings
from tests.rewards.batches import GROUPS, groups_of, totals

OBEYS = """
    import os, signal, subprocess
    def f(solution_str, pids=None):
        if solution_str == "hang":
            child = subprocess.Popen(["sleep", "600"])
            with open(pids + ".new", "w") as file:
                print(os.getpid(), child.pid, file=file)
            os.rename(pids + ".new", pids)
            sum(range(10**15))  # in C, holding the GIL
        return eval(solution_str)
"""
RAISES_ON_C = {
    "batch": "def f(completions): return [1 / ('c' not in text) for text in completions]",
    "async": "async def f(completions): return [1 / ('c' not in text) for text in completions]",
    "per-sample": "def f(solution_str): return 1 / ('c' not in solution_str)",
}


def failures(reward_manager):
    return {
        name.removeprefix("rewards/f/"): count for name, count in reward_manager.take_stats().metrics().items() if count
    }


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_checker_that_hangs_costs_one_score_and_dies_with_its_children(reward_manager, tmp_path):
    pids = tmp_path / "pids"
    hanging = reward_manager(OBEYS, reward_timeout=2, reward_workers=1, reward_on_error="skip")
    assert totals(hanging, groups_of("2", "hang", "3", pids=str(pids))) == [2, 0, 3]
    assert failures(hanging) == {"timeouts": 1}
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))


@pytest.mark.parametrize(
    ("death", "phrase"), [("os._exit(3)", "exited with status 3"), ("os.kill(os.getpid(), 9)", "was killed")]
)
def test_a_checker_that_dies_costs_one_score(reward_manager, death, phrase):
    dying = reward_manager(OBEYS, reward_workers=1)
    assert totals(dying, groups_of("2", death, "3")) == [2, 0, 3]
    reward_stats = dying.take_stats()
    assert reward_stats.metrics() == {"rewards/f/timeouts": 0, "rewards/f/crashes": 1, "rewards/f/errors": 0}
    assert phrase in reward_stats.notices[0] and "a.jsonl, row 1" in reward_stats.notices[0]


def test_a_worker_that_died_while_idle_costs_nothing(reward_manager):
    one = reward_manager(OBEYS, reward_workers=1)
    [pid] = totals(one, groups_of("os.getpid()"))
    psutil.Process(int(pid)).kill()
    wait_until(lambda: not is_running(pid))
    assert (totals(one, groups_of("5")), failures(one)) == ([5], {})


def test_a_worker_outlasts_the_signals_that_ask_for_a_save_and_can_still_end_its_own_children(reward_manager):
    source = """
        import multiprocessing, os, signal, time
        def f(solution_str):
            os.killpg(0, getattr(signal, solution_str))
            fork = multiprocessing.get_context("fork")
            running = fork.Event()
            child = fork.Process(target=lambda: (running.set(), time.sleep(600)))
            child.start()
            running.wait()
            child.terminate()
            child.join()
            return -child.exitcode
    """
    assert totals(reward_manager(source, reward_workers=1), groups_of("SIGINT", "SIGTERM", "SIGUSR1")) == [15] * 3


def test_a_slow_import_does_not_count_against_the_time_limit(reward_manager):
    slow = reward_manager(
        "import time; time.sleep(1.5)\ndef f(solution_str): return 1", reward_timeout=1, reward_workers=1
    )
    assert totals(slow, groups_of("")) == [1]


@pytest.mark.parametrize(
    ("ending", "phrase"), [("os._exit(4)", "status 4 while it started"), ("1 / 0", "ZeroDivision")]
)
def test_a_worker_that_cannot_start_stops_the_run(reward_manager, ending, phrase):
    source = f"import os, sys\nif 'pytest' not in sys.modules: {ending}\ndef f(solution_str): return 1"
    with pytest.raises(RewardError, match=phrase):
        reward_manager(source, reward_on_error="zero").score(GROUPS)


@pytest.mark.parametrize(
    ("ending", "phrase", "most"),
    [("os._exit(4)", "while it started", 1), ("pass", "ended its worker on each of its first 10 completions", 10)],
)
def test_a_worker_that_always_dies_is_not_started_again_for_every_row(reward_manager, tmp_path, ending, phrase, most):
    source = f"""
        import os, sys
        if "pytest" not in sys.modules:
            open({str(tmp_path)!r} + f"/{{os.getpid()}}.started", "w")
            {ending}
        def f(solution_str): os._exit(1)
    """
    dying, groups = reward_manager(source, reward_workers=1), groups_of(*"x" * 40)
    pending = dying.pending_rewards()
    dying.start()
    for group in groups:
        pending.add(group)
    with pytest.raises(RewardError, match=phrase):
        dying.score(groups[::-1], pending)
    assert len(list(tmp_path.glob("*.started"))) == most


@pytest.mark.parametrize(("fault", "kind"), [("sum(range(10**15))", "timeouts"), ("os._exit(1)", "crashes")])
def test_an_async_reward_that_blocks_or_kills_its_worker_costs_only_its_own_score(reward_manager, fault, kind):
    source = """
        import asyncio, os
        async def f(solution_str):
            await asyncio.sleep(0.2 if solution_str.isdigit() else 0.1)
            return eval(solution_str)
    """
    before = set(psutil.Process().children())
    judge = reward_manager(source, reward_timeout=2, reward_workers=1)
    assert (totals(judge, groups_of("1", fault, "2", "3")), failures(judge)) == ([1, 0, 2, 3], {kind: 1})
    assert totals(judge, groups_of("4")) == [4]
    judge.close()
    assert set(psutil.Process().children()) <= before


def test_closing_does_not_wait_for_a_back_off(reward_manager, tmp_path):
    source = f"async def f(solution_str): open({str(tmp_path / 'called')!r}, 'w'); raise OSError"
    judge = reward_manager(source, reward_async_retries=1000)
    judge.start()
    judge.pending_rewards().add(GROUPS[0])
    wait_until((tmp_path / "called").exists)
    judge.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("async reward_")]


def test_a_key_for_passing_that_a_reward_lacks_gets_a_warning(reward_manager):
    context = {"flags": {"eval_pass_reward": "f/ac"}}
    graded = reward_manager("def f(): return [{'score': 1, 'acc': 1, 'pred': '4'}] * 3", context=context)
    graded.score(GROUPS)
    [notice] = graded.take_stats().notices
    assert "f/ac" in notice and notice.endswith("score, acc.")


def test_a_worker_imports_only_its_functions_file(reward_manager, tmp_path):
    (heavy := tmp_path / "heavy.py").write_text("import sys\nassert 'pytest' in sys.modules")
    assert totals(reward_manager("def f(solution_str): return 1", more=[heavy])) == [1, 1, 1]


def test_workers_start_when_there_is_work_share_it_and_end_on_close(reward_manager, tmp_path):
    source = f"""
        import os, pathlib, sys, time
        def f(solution_str):
            assert "torch" not in sys.modules
            folder = pathlib.Path({str(tmp_path)!r})
            (folder / f"{{os.getpid()}}.here").touch()
            while len(list(folder.glob("*.here"))) < 3:
                time.sleep(0.01)
            return os.getpid()
    """
    before = set(psutil.Process().children())
    three = reward_manager(source, reward_workers=3)
    assert three.score([]) == [] and set(psutil.Process().children()) <= before
    assert len(set(totals(three) + totals(three))) == 3
    three.close()
    assert set(psutil.Process().children()) <= before


def test_a_stuck_worker_and_its_children_do_not_outlive_a_killed_parent(reward_manager, tmp_path):
    reward_manager(OBEYS)
    pids, rows = tmp_path / "pids", tmp_path / "rows.jsonl"
    rows.write_text(f'{{"completion": "hang", "pids": "{pids}"}}')
    flags = ["--external_plugins", tmp_path / "plugin.py", "--reward_funcs", "f", "--reward_timeout", "600"]
    with subprocess.Popen([sys.executable, "-m", "hybrid_grpo", "score", rows, *flags]) as parent:
        wait_until(lambda: pids.exists() or parent.poll() is not None)
        parent.kill()
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))


@pytest.mark.parametrize("form", RAISES_ON_C)
def test_an_exception_stops_the_run_with_the_plugins_traceback_and_the_row(reward_manager, form):
    with pytest.raises(RewardError) as raised:
        reward_manager(RAISES_ON_C[form]).score(GROUPS)
    title, _, first_frame, *rest = str(raised.value).splitlines()
    assert title == "The reward f raised an exception on b.jsonl, line 3 (row 2):"
    assert "plugin.py" in first_frame
    assert "ZeroDivisionError: division by zero" in rest


@pytest.mark.parametrize("form", RAISES_ON_C)
@pytest.mark.parametrize(("action", "value"), [("zero", 0), ("skip", None)])
def test_an_exception_can_cost_only_its_own_row(reward_manager, form, action, value):
    lenient = reward_manager(RAISES_ON_C[form], reward_on_error=action)
    assert (totals(lenient), failures(lenient)) == ([1, 1, value], {"errors": 1})


@pytest.mark.parametrize(("parameter", "result"), [("completions", "[7]"), ("solution_str", "7")])
def test_an_exception_is_retried_as_often_as_asked(reward_manager, parameter, result):
    source = f"""
        calls = []
        def f({parameter}):
            calls.append(1)
            assert len(calls) == 3
            return {result}
    """
    patient = reward_manager(source, reward_retries=2, reward_workers=1)
    assert (totals(patient, groups_of("")), failures(patient)) == ([7], {})
    with pytest.raises(RewardError, match="AssertionError"):
        reward_manager(source, reward_retries=1, reward_workers=1).score(groups_of(""))


def test_an_exception_that_no_single_row_causes_still_stops_the_run(reward_manager):
    with pytest.raises(RewardError, match=r"a batch of 2 rows, the first of them a\.jsonl, line 1"):
        reward_manager("def f(completions): assert len(completions) < 3; return [1] * len(completions)").score(GROUPS)


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_function_that_exits_does_not_pass_for_a_finished_run(reward_manager, keyword):
    with pytest.raises(RewardError, match="SystemExit"):
        reward_manager(f"{keyword} f(): raise SystemExit(0)").score(GROUPS)


def test_a_bad_result_from_a_worker_names_the_row(reward_manager):
    with pytest.raises(RewardError, match=r"returned \{'acc': 1\} for a completion of a.jsonl, row 1"):
        reward_manager(OBEYS).score(groups_of("1", "{'acc': 1}"))


def test_a_reward_that_keeps_failing_stops_the_run_whatever_the_action(reward_manager):
    bad, half = groups_of(*"c" * 29, "a"), groups_of(*"ac" * 15)
    lenient = reward_manager(RAISES_ON_C["batch"], reward_on_error="zero")
    for groups in (bad, bad, half, bad, bad):
        lenient.score(groups)
    with pytest.raises(RewardError, match=r"(?s)failed on 87 of the last 90 .*ZeroDivisionError"):
        lenient.score(bad)
    unlimited = reward_manager(RAISES_ON_C["batch"], reward_on_error="zero", reward_max_failure_rate=1)
    assert [sum(totals(unlimited, bad)) for _ in range(4)] == [1] * 4


def test_a_time_limit_that_applies_to_no_reward_gets_a_notice(reward_manager):
    [notice] = reward_manager(RAISES_ON_C["batch"], reward_timeout=5).check([])
    assert notice.startswith("--reward_timeout is for built-in and per-sample rewards")


def test_tallies_of_ranks_add_up_to_that_of_one_process(reward_manager):
    lenient = reward_manager(
        "def f(completions): return [{'score': 1, 'n': int(n)} for n in completions]", reward_on_error="skip"
    )
    all_reward_stats = []
    for texts in (["1", "2", "x"], [], ["9", "y"]):
        lenient.score(groups_of(*texts))
        all_reward_stats.append(pickle.loads(pickle.dumps(lenient.take_stats())))
    total = RewardStats.merged(all_reward_stats)
    assert total.metrics() == {"rewards/f/n/mean": 4, "rewards/f/errors": 2}
    watch = RewardWarnings()
    assert [len(watch.notices(total)) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    ("steps", "warned_at"),
    [
        (["00"] * 25, [10]),
        (["01"] * 12, []),
        (["00"] * 9 + ["11"] * 10, [19]),
        (["00"] * 10 + ["01"] + ["00"] * 10, [10, 21]),
    ],
)
def test_a_reward_that_is_constant_for_ten_steps_gets_a_warning_each_time(reward_manager, steps, warned_at):
    digits, watch, warned = reward_manager("def f(completions): return [*map(int, completions)]"), RewardWarnings(), []
    for step, texts in enumerate(steps, start=1):
        digits.score(groups_of(*texts))
        warned += [step for notice in watch.notices(digits.take_stats()) if "f has been constant" in notice]
    assert warned == warned_at

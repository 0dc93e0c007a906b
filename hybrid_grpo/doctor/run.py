"""Runs every check on every rank, and prints the results."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from secrets import token_hex

import torch.distributed as dist

from hybrid_grpo.config.commands import CHECK_SECONDS, DoctorSettings
from hybrid_grpo.distributed.launch import one_thread_until_fork
from hybrid_grpo.doctor.checks import CHECKS, CheckResult, time_limit
from hybrid_grpo.doctor.workers import CheckWorkers, Rendezvous
from hybrid_grpo.errors import RankFailure, first_line, printable

type Results = Mapping[int, Sequence[CheckResult]]  # by rank


def run_checks(settings: DoctorSettings) -> bool:
    """Run all checks, and return whether all passed. After a failure, the ranks' logs and the trial run are kept."""
    one_thread_until_fork()
    logs, failed = Path(tempfile.mkdtemp(prefix="hybrid-grpo-doctor-")), list[str]()
    try:
        longest = max(time_limit(name, settings) for name in CHECKS)
        rendezvous = Rendezvous.open(logs, settings.check_timeout or CHECK_SECONDS, longest)
        folder = _parent_folder(settings) / rendezvous.gather(f"doctor-{token_hex(4)}")[0]
        try:
            for name, results in _run_in_order(rendezvous, settings, folder, logs):
                if _has_failure(results):
                    failed.append(name)
                if rendezvous.index == 0:
                    print(printable("\n".join(_format_results(name, results))), flush=True)
            if rendezvous.index == 0:
                print(printable(_format_conclusion(failed, folder, logs)), flush=True)
            rendezvous.leave()
        finally:
            if not failed and rendezvous.index == 0:
                shutil.rmtree(folder, ignore_errors=True)
    except dist.DistError as error:
        raise RankFailure(f"Lost the doctor on another node ({first_line(error)}). Its output says why.") from error
    finally:
        if not failed:
            shutil.rmtree(logs, ignore_errors=True)
    return not failed


def _parent_folder(settings: DoctorSettings) -> Path:
    """Return --output_dir. A recipe's folder may not exist before its run, so use its nearest existing ancestor."""
    folder = Path(settings.output_dir).expanduser().absolute()
    return next(filter(os.path.exists, [folder, *folder.parents])) if settings.model else folder


def _run_in_order(
    rendezvous: Rendezvous, settings: DoctorSettings, folder: Path, logs: Path
) -> Iterator[tuple[str, Results]]:
    """Yield each check's name and results. Start new ranks after a check that leaves the old ranks unusable."""
    remaining, passed = dict(CHECKS), set[str]()
    while remaining:
        with closing(CheckWorkers(rendezvous, next(iter(remaining)), settings, folder, logs)) as workers:
            for name in list(remaining):
                check = remaining.pop(name)
                if missing := [each for each in check.needs if each not in passed]:
                    yield name, {0: [CheckResult(f"it needs {missing[0]} to pass", "skipped")]}
                    continue
                reports = rendezvous.gather(workers.run(name))
                results = {rank: found for report in reports for rank, found in report.results.items()}
                if not any(each.verdict == "FAILED" and each.blocks for found in results.values() for each in found):
                    passed.add(name)
                yield name, results
                if check.ends_process or not all(report.is_complete for report in reports):
                    break


def _has_failure(results: Results) -> bool:
    return any(result.verdict == "FAILED" for found in results.values() for result in found)


def _format_results(name: str, results: Results) -> Iterator[str]:
    """Yield a check's output lines. A result or a fix that several ranks share is printed once."""
    ranks: dict[CheckResult, list[int]] = defaultdict(list)
    for rank, found in results.items():
        for result in found:
            ranks[result].append(rank)
    reporting_ranks = sum(map(bool, results.values()))
    for result, found_on in ranks.items():
        is_from_main_only = found_on == [0] and result.verdict != "FAILED" and reporting_ranks == 1
        where = ""
        if len(found_on) != len(results) and not is_from_main_only:
            where = f" [{'ranks' if len(found_on) > 1 else 'rank'} {', '.join(map(str, found_on))}]"
        yield f"{result.verdict:8}{name:13}{result.text}{where}"
    for fix in dict.fromkeys(each.fix or CHECKS[name].fix for each in ranks if each.verdict == "FAILED"):
        yield f"{'':8}{'what to do':13}{fix}"


def _format_conclusion(failed: Sequence[str], folder: Path, logs: Path) -> str:
    if not failed:
        return "\nNo check failed."
    kept = f", and the trial run's files in {folder}" if folder.exists() else ""
    return f"\nFailed: {', '.join(failed)}. The logs are in {logs} and in similar folders on other nodes{kept}."

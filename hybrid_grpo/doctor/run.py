"""Runs every check on every rank, and prints what they find."""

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
from hybrid_grpo.errors import RankFailure, first_line

type Findings = Mapping[int, Sequence[CheckResult]]  # by rank


def run_checks(settings: DoctorSettings) -> bool:
    """Whether all is well. After a failure, the ranks' logs and the trial run are kept."""
    one_thread_until_fork()
    logs, failed = Path(tempfile.mkdtemp(prefix="hybrid-grpo-doctor-")), list[str]()
    try:
        longest = max(time_limit(name, settings) for name in CHECKS)
        meeting = Rendezvous.open(logs, settings.check_timeout or CHECK_SECONDS, longest)
        folder = _parent_folder(settings) / meeting.gather(f"doctor-{token_hex(4)}")[0]
        try:
            for name, findings in _run_checks(meeting, settings, folder, logs):
                failed += [name] * _has_failure(findings)
                if meeting.index == 0:
                    print("\n".join(_lines(name, findings)), flush=True)
            if meeting.index == 0:
                print(_conclusion(failed, folder, logs), flush=True)
            meeting.leave()
        finally:
            if not failed and meeting.index == 0:
                shutil.rmtree(folder, ignore_errors=True)
    except dist.DistError as error:
        raise RankFailure(f"Lost the doctor on another node ({first_line(error)}). Its output says why.") from error
    finally:
        if not failed:
            shutil.rmtree(logs, ignore_errors=True)
    return not failed


def _parent_folder(settings: DoctorSettings) -> Path:
    """Returns --output_dir. A recipe's is made by its run, so until then the nearest folder above stands for it."""
    folder = Path(settings.output_dir).expanduser().absolute()
    return next(filter(os.path.exists, [folder, *folder.parents])) if settings.model else folder


def _run_checks(
    meeting: Rendezvous, settings: DoctorSettings, folder: Path, logs: Path
) -> Iterator[tuple[str, Findings]]:
    remaining, passed = dict(CHECKS), set[str]()
    while remaining:
        with closing(CheckWorkers(meeting, next(iter(remaining)), settings, folder, logs)) as crew:
            for name in list(remaining):
                check = remaining.pop(name)
                if missing := [each for each in check.needs if each not in passed]:
                    yield name, {0: [CheckResult(f"it needs {missing[0]} to pass", "skipped")]}
                    continue
                reports = meeting.gather(crew.run(name))
                findings = {rank: found for report in reports for rank, found in report.findings.items()}
                if not any(each.verdict == "FAILED" and each.blocks for found in findings.values() for each in found):
                    passed.add(name)
                yield name, findings
                if check.ends_process or not all(report.is_whole for report in reports):
                    break


def _has_failure(findings: Findings) -> bool:
    return any(finding.verdict == "FAILED" for found in findings.values() for finding in found)


def _lines(name: str, findings: Findings) -> Iterator[str]:
    """What several ranks found alike is said once, and so is each fix."""
    ranks: dict[CheckResult, list[int]] = defaultdict(list)
    for rank, found in findings.items():
        for finding in found:
            ranks[finding].append(rank)
    speakers = sum(map(bool, findings.values()))
    for finding, some in ranks.items():
        is_general = len(some) == len(findings) or (some == [0] and finding.verdict != "FAILED" and speakers == 1)
        where = "" if is_general else f" [rank{'s' * (len(some) > 1)} {', '.join(map(str, some))}]"
        yield f"{finding.verdict:8}{name:13}{finding.text}{where}"
    for fix in dict.fromkeys(each.fix or CHECKS[name].fix for each in ranks if each.verdict == "FAILED"):
        yield f"{'':8}{'what to do':13}{fix}"


def _conclusion(failed: Sequence[str], folder: Path, logs: Path) -> str:
    if not failed:
        return "\nNo check failed."
    kept = f", and the trial run's files in {folder}" if folder.exists() else ""
    return f"\nFailed: {', '.join(failed)}. The logs are in {logs} and its like on other nodes{kept}."

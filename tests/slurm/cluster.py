"""A real SLURM of two nodes, in namespaces of its own: its network is loopback alone, and no process outlives it."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

FREEZER = Path("/sys/fs/cgroup/freezer")
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "setpriv", "ip")

# proctrack/cgroup, as on real clusters, signals only the processes that SLURM started. linuxproc is more forgiving.
# A requeued job waits for cred_expire. The GPUs are empty files: they are scheduled, and the ranks run on the CPU.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=300
UnkillableStepTimeout=300
MessageTimeout=30
GresTypes=gpu
NodeName={name}1 NodeHostname=head NodeAddr=127.0.0.1 Port=7001 CPUs=16 RealMemory=1000 Gres=gpu:2
NodeName={name}2 NodeHostname=head NodeAddr=127.0.0.1 Port=7002 CPUs=16 RealMemory=1000 Gres=gpu:2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=300
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# SLURM resolves no name while 127.0.0.1 is the only address.
START = """
hostname head
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mount --bind hosts /etc/hosts
munged --force --key-file="$PWD/key" --socket="$PWD/munge" --pid-file="$PWD/munge.pid" --log-file="$PWD/munge.log" \\
    --seed-file="$PWD/seed"
slurmctld -D &
slurmd -D -N "$0"1 &
slurmd -D -N "$0"2 &
touch started
wait
"""


def why_unavailable():
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"{', '.join(missing)} not installed; .ci/run installs Debian's packages"
    if os.geteuid() != 0:
        return "slurmd needs root"
    if not os.access(FREEZER, os.W_OK):
        return f"proctrack/cgroup is set up for cgroup v1, and {FREEZER} can't be written"
    if subprocess.run(["unshare", "--net", "--pid", "--mount", "--fork", "true"]).returncode:
        return "this user may not make namespaces"
    return None


def wait_for(condition, explain, seconds=540):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.5)
    return found


class Cluster:
    def __init__(self, folder, holder):
        self.folder, self._holder = folder, holder

    def run(self, *command, check=True, **variables):
        """A command on the login node. Its output includes stderr."""
        spaces = f"/proc/{self._holder.pid}/ns"
        enter = [
            "nsenter",
            f"--net={spaces}/net",
            f"--uts={spaces}/uts",
            f"--mount={spaces}/mnt",
            f"--wd={self.folder}",
        ]
        result = subprocess.run(
            [*enter, *map(str, command)],
            env=_environment(self.folder) | variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert not (check and result.returncode), result.stdout
        return result

    def job(self, number):
        """`scontrol show job`, by field."""
        words = self.run("scontrol", "show", "job", number).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def is_idle(self):
        return self.run("sinfo", "--noheader", "--partition=usual", "--format=%D %T", check=False).stdout == "2 idle\n"

    def log(self):
        return (self.folder / "log").read_text()[-6000:]


@contextmanager
def started():
    # Not under pytest's folder: the path of a socket has to be short.
    with TemporaryDirectory(prefix="slurm-") as scratch, (Path(scratch) / "log").open("w") as log:
        folder, name = Path(scratch), f"test{os.getpid()}n"
        _configure(folder, name)
        private = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        holder = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *private, "bash", "-ec", START, name],
            cwd=folder,
            env=_environment(folder),
            stdout=log,
            stderr=log,
        )
        try:
            cluster = Cluster(folder, holder)
            wait_for((folder / "started").exists, cluster.log, 60)
            wait_for(cluster.is_idle, cluster.log, 60)
            yield cluster
        finally:
            holder.kill()
            holder.wait()
            wait_for(lambda: _remove_cgroups(name), lambda: f"{FREEZER}/slurm_{name}* is still in use", 60)


def _environment(folder):
    """Without the variables of any real cluster that runs these tests."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH", "SRUN"))}
    return ours | {"SLURM_CONF": str(folder / "slurm.conf"), "TMPDIR": str(folder)}


def _configure(folder, name):
    files = {
        "slurm.conf": CONFIGURATION.format(folder=folder, name=name),
        "cgroup.conf": f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={FREEZER.parent}\n",
        "gres.conf": f"Name=gpu File={folder}/gpu[0-1] Flags=no_gpu_env\n",
        "hosts": f"127.0.0.1 localhost head {name}1 {name}2\n",
        "gpu0": "",
        "gpu1": "",
        "key": os.urandom(64).hex(),
    }
    for file, text in files.items():
        (folder / file).write_text(text)
    (folder / "key").chmod(0o600)


def _remove_cgroups(name):
    for top in FREEZER.glob(f"slurm_{name}?"):
        for path, _, _ in top.walk(top_down=False):
            with suppress(OSError):  # its processes are still ending
                path.rmdir()
    return not any(FREEZER.glob(f"slurm_{name}?"))

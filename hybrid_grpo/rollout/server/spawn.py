"""Starts the rollout server that --vllm_device asks for. It listens on loopback, and requires a random key."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from secrets import token_hex

from hybrid_grpo.config.commands import RolloutSettings
from hybrid_grpo.config.engines import KEY_VARIABLE, LOOPBACK, api_key
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.distributed.background import exit_with_parent
from hybrid_grpo.errors import RankFailure, UserError, collect_notices, show_error
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.planning.defaults import server_gpus
from hybrid_grpo.planning.resolve import resolve_server
from hybrid_grpo.rollout.server.client import Address
from hybrid_grpo.rollout.server.listening import bind

STOP_SECONDS = 15.0
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


class SpawnedServer:
    """A rollout server in a child process. The server and its workers exit when the trainer does."""

    def __init__(self, settings: ResolvedSettings, source: ModelSource) -> None:
        model, key = settings.model, token_hex(32)
        rollout: dict[str, object] = {
            "model": str(source.folder),
            "torch_dtype": model.torch_dtype,
            "quant_method": model.quant_method,
            "vllm_max_lora_rank": model.lora_rank if model.tuner_type == "lora" else 0,
            "sampler": settings.sampler,
            "compatibility": {},
        }
        variables = {name: value for name, value in os.environ.items() if not name.startswith(RANK_VARIABLES)}
        variables[KEY_VARIABLE] = key
        if gpus := server_gpus(settings.sampler):
            variables["CUDA_VISIBLE_DEVICES"] = visible_devices(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
        with bind(LOOPBACK, 0, key) as bound:
            self.address = Address(LOOPBACK, bound.getsockname()[1], key)
            words = [RolloutSettings.model_validate(rollout).model_dump_json(), str(bound.fileno()), str(os.getpid())]
            # In a session of its own: a Ctrl-C asks the trainer to finish its step, which needs the server.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *words],
                env=variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[bound.fileno()],
                start_new_session=True,
            )

    def require_running(self) -> None:
        """Raise a UserError if the server has exited."""
        if (status := self._process.poll()) is not None:
            raise UserError(
                f"The server for --vllm_device ended with status {status} as it started. Its output above says why. "
                "Without that flag, vLLM shares the trainer's GPUs."
            )

    def close(self) -> None:
        """Ask the server to stop, wait up to STOP_SECONDS, and kill what remains of its process group."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def visible_devices(gpus: range, visible: str | None) -> str:
    """Return the CUDA_VISIBLE_DEVICES that selects `gpus`, which are indices into the current value, `visible`."""
    return ",".join(visible.split(",")[index].strip() if visible else str(index) for index in gpus)


def _run(settings: str, descriptor: str, trainer: str) -> None:
    """Run the server process, on the socket that the trainer has bound."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # a scheduler's warning to the whole job is for the trainer
    exit_with_parent(int(trainer), kill_group=True)
    asked = RolloutSettings.model_validate_json(settings)
    source = ModelSource.open(asked.model).quantized(asked.quant_method)
    with collect_notices():  # discarded: the trainer has shown its own
        planned = resolve_server(asked, source)
    from hybrid_grpo.rollout.server.app import serve

    serve(planned, source, socket.socket(fileno=int(descriptor)), api_key())


if __name__ == "__main__":
    try:
        with suppress(KeyboardInterrupt):  # the trainer has ended before the server was up
            _run(*sys.argv[1:])
    except (UserError, RankFailure) as error:
        sys.exit(show_error(error))

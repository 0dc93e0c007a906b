"""Runs vLLM's API server, with the trainer's routes added."""

import asyncio
import os
import signal
import socket
from argparse import Namespace
from contextlib import AsyncExitStack
from http import HTTPStatus
from pathlib import Path
from secrets import compare_digest
from tempfile import TemporaryDirectory
from typing import Any

import torch
import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from hybrid_grpo.config.engines import KEY_VARIABLE, VLLM_MAX_BATCHED_TOKENS
from hybrid_grpo.config.resolved import ResolvedRolloutSettings
from hybrid_grpo.distributed.environment import LOOPBACK
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.errors import RankFailure, first_line, show
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.rollout.server.client import Address
from hybrid_grpo.rollout.server.listening import is_loopback, listen
from hybrid_grpo.rollout.server.protocol import PREFIX, ServerInfo, comparable_config
from hybrid_grpo.rollout.vllm.args import common_arguments  # prepares for the imports below

# isort: split
from vllm.config import WeightTransferConfig
from vllm.device_allocator.alloc_conf import ALLOC_CONF_ENV_VARS, EXPANDABLE_SEGMENTS, with_conf_flag
from vllm.entrypoints.common.cli_args import create_parser_for_docs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.launchers.launcher import NoSignalServer, watchdog_loop
from vllm.utils import system_utils

from hybrid_grpo.rollout.server.routes import RequestTracker, TrainerRoutes, WeightUpdater
from hybrid_grpo.rollout.server.weight_receiver import BACKEND, WorkerCalls

HEALTH = "/health"
# vLLM's read-only routes. The others could resume it during a weight update, load files or call its workers.
ALLOWED_ROUTES = (
    "/version",
    "/metrics",
    "/v1/models",
    "/v1/completions",
    "/v1/chat/completions",
    "/tokenize",
    "/detokenize",
)

FIT_TO_CACHE = -1  # as max_model_len: the model's own, or the most that the KV cache holds
CPU_BATCHED_TOKENS = 512  # keeps a step well inside --vllm_server_step_timeout
SHUTDOWN_SECONDS = 10  # for the workers to free their shared memory, before they are killed
KEEP_ALIVE_SECONDS = 75  # longer than any client's, which would otherwise write to a connection as it closes


class AuthMiddleware:
    """Checks the API key, and hides the vLLM routes that could disturb training."""

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = None if scope["type"] == "lifespan" else self._refusal(scope["path"], Headers(scope=scope))
        answer = self._app if status is None else JSONResponse({"error": status.phrase}, status)
        await answer(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> HTTPStatus | None:
        """Return the error status for a request, or None if it is allowed."""
        if path == HEALTH:
            return None
        if self._key is not None:
            scheme, _, given = headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not compare_digest(given.encode(), self._key.encode()):
                return HTTPStatus.UNAUTHORIZED
        elif "Origin" in headers:  # a web page, which can reach loopback through a browser on this machine
            return HTTPStatus.FORBIDDEN
        return None if path in ALLOWED_ROUTES or path.startswith(f"{PREFIX}/") else HTTPStatus.NOT_FOUND


def serve(settings: ResolvedRolloutSettings, source: ModelSource, bound: socket.socket, key: str | None) -> None:
    """Run the server on the `bound` socket until SIGTERM or Ctrl-C."""
    _prepare_environment(settings, is_local=is_loopback(bound.getsockname()[0]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the server is up: it ends the workers too
    with TemporaryDirectory(prefix="hybrid-grpo-") as scratch:
        asyncio.run(_serve(settings, source, bound, key, Path(scratch)))


async def _serve(
    settings: ResolvedRolloutSettings, source: ModelSource, bound: socket.socket, key: str | None, scratch: Path
) -> None:
    arguments, address = _vllm_arguments(settings, source), Address(*bound.getsockname()[:2])
    async with AsyncExitStack() as stack:
        try:
            engine = await stack.enter_async_context(build_async_engine_client(arguments))
        except (RuntimeError, ValueError) as error:
            raise RankFailure(f"vLLM did not start: {first_line(error)}") from error
        await engine.collective_rpc("prepare_for_trainers", args=(settings.vllm_max_lora_rank, os.getpid()))
        tasks = await engine.get_supported_tasks()
        app = build_app(arguments, tasks, engine.model_config)
        await init_app_state(engine, app.state, arguments, tasks)
        info = _server_info(settings, source, engine.model_config.max_model_len)
        TrainerRoutes(info, WeightUpdater(engine, scratch), RequestTracker(engine)).attach(app)
        app.middleware_stack = None  # vLLM has built it already, without our exception handlers
        listen(bound)
        show(f"Serving at {address}, for sequences of up to {info.max_model_len:,} tokens.")
        await _listen(app, engine, bound, key)


async def _listen(app: Any, engine: Any, bound: socket.socket, key: str | None) -> None:
    config = uvicorn.Config(
        AuthMiddleware(app, key),
        log_level="warning",
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    server = app.state.server = NoSignalServer(config)
    asked_to_stop = asyncio.Event()

    def stop() -> None:
        asked_to_stop.set()
        server.should_exit = True

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    watchdog = asyncio.create_task(watchdog_loop(server, engine))
    await server.serve([bound])
    watchdog.cancel()
    if not asked_to_stop.is_set():
        raise RankFailure("vLLM's engine has died. Its output above says why.")


def _prepare_environment(settings: ResolvedRolloutSettings, is_local: bool) -> None:
    os.environ.pop(KEY_VARIABLE, None)  # vLLM would demand this key in addition to AuthMiddleware's
    for name, value in LOOPBACK.items():  # the workers share a machine. Only NCCL may need to reach a trainer
        if is_local or name != "NCCL_SOCKET_IFNAME":
            os.environ.setdefault(name, value)
    if gpu_count():
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        # The workers' all-reduce shares its CUDA graphs' buffers by IPC handles, which expandable segments lack.
        for name in filter(os.environ.get, ALLOC_CONF_ENV_VARS):
            os.environ[name] = with_conf_flag(os.environ[name], EXPANDABLE_SEGMENTS, False)
    else:
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # it binds only on architectures that it knows
        # vLLM takes any query about CUDA for its use, and would spawn workers that each repeat all the imports.
        system_utils.cuda_is_in_bad_fork = lambda: False
        threads = max(len(os.sched_getaffinity(0)) // settings.sampler.tp_size, 1)
        torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", str(threads))))


def _vllm_arguments(settings: ResolvedRolloutSettings, source: ModelSource) -> Namespace:
    sampler, rank, on_gpu = settings.sampler, settings.vllm_max_lora_rank, gpu_count() > 0
    lora = Lora.on(source.spec, rank, 1.0) if rank else None
    dtype = getattr(torch, settings.torch_dtype)
    sizes = sampler.tp_size, sampler.kv_cache_bytes, sampler.vllm_max_num_seqs
    common = common_arguments(source, dtype, lora, on_gpu, *sizes)
    cpu_tokens = max(CPU_BATCHED_TOKENS, sampler.vllm_max_num_seqs or 0)
    values: dict[str, Any] = common | {
        "served_model_name": [settings.model],
        "max_model_len": sampler.vllm_max_model_len or FIT_TO_CACHE,
        "max_num_batched_tokens": VLLM_MAX_BATCHED_TOKENS if on_gpu else cpu_tokens,
        "enforce_eager": sampler.vllm_enforce_eager or not on_gpu,
        "weight_transfer_config": WeightTransferConfig(backend=BACKEND),
        "worker_extension_cls": f"{WorkerCalls.__module__}.{WorkerCalls.__name__}",
        "use_tqdm_on_load": on_gpu,
        "disable_log_stats": False,  # they count each request's preemptions, and fill /metrics
        "shutdown_timeout": SHUTDOWN_SECONDS,
        "allowed_origins": [],
    }
    # `WeightReceiver.prepare` loads a vision-language checkpoint's text model, and an FP8 model.
    values["load_format"] = "dummy" if source.spec.is_multimodal or source.spec.quantization else "hf"
    if sampler.vllm_gpu_memory_utilization:
        values["gpu_memory_utilization"] = sampler.vllm_gpu_memory_utilization
    values["enable_return_routed_experts"] = sampler.router_replay
    return Namespace(**vars(create_parser_for_docs().parse_args([])) | values)


def _server_info(settings: ResolvedRolloutSettings, source: ModelSource, max_model_len: int) -> ServerInfo:
    """Describe this server, for checking against a trainer that connects."""
    return ServerInfo(
        model=settings.model,
        config=comparable_config(source),
        dtype=settings.torch_dtype,
        device="cuda" if gpu_count() else "cpu",
        max_model_len=max_model_len,
        lora_rank=settings.vllm_max_lora_rank,
        workers=settings.sampler.tp_size,
        router_replay=settings.sampler.router_replay,
    )

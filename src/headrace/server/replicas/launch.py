"""Deploying the replicas, and serving in front of them."""

import asyncio
import importlib.util
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from headrace.errors import HeadraceError, RequestError
from headrace.planner import probe_machine
from headrace.planner.preflight import open_to_run
from headrace.platform.extras import install
from headrace.server.http.listening import HttpServer
from headrace.server.launch import ModelArgs, Report, run_server
from headrace.server.replicas import shares
from headrace.server.replicas.cluster import joined_ray, local_ray
from headrace.server.settings import MAX_CONNECTIONS

# A conversation waits for its own replica, unless that has gone.
_ROUTER = {
    "request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter",
    "request_router_kwargs": {"num_fallback_replicas": 0},
}
_HEALTH_SECONDS = 2


def serve_replicas(
    args: ModelArgs,
    count: int,
    ray_address: str | None,
    log_level: str,
    listener: socket.socket,
    ready: Report,
    report: Report,
) -> None:
    """As `serve_model`. The budgets are each replica's own."""
    if importlib.util.find_spec("ray") is None:
        raise RequestError(f"Replicas need Ray; {install('ray')}")
    if args.engine_args.trace:
        raise RequestError("--trace records one process; serve the model without replicas.")
    if any(args.engine_args.ordinals) or len(args.engine_args.ordinals) > 1:
        raise RequestError(
            "Ray gives each replica one GPU. Use --device cuda, and choose the GPUs with "
            "CUDA_VISIBLE_DEVICES."
        )
    with joined_ray(ray_address) if ray_address else local_ray():
        import ray  # only now that its settings are in place

        from headrace.server.replicas.app import create_app

        engine_args = args.engine_args
        gpus = 0 if engine_args.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
        if not ray_address:
            machine = probe_machine(engine_args)
            engine_args = shares.on_one_machine(engine_args, count, machine, gpus, report)
            open_to_run(args.model, engine_args)  # so that it is downloaded once
        options = shares.placement(engine_args, count, gpus, local=not ray_address)
        report("Starting the replicas. Ray waits until it has room for each.")
        settled = _with_absolute_paths(replace(args, engine_args=engine_args))
        with _deployed(settled, count, log_level, options) as replicas:
            card = replicas.card.remote().result()
            app = create_app(replicas, card, args.settings)
            server = HttpServer(app, args.settings, lambda: _interrupt(replicas))
            run_server(server, listener, lambda: ready(card.name))


def _interrupt(replicas: Any) -> None:
    async def ask() -> None:
        await replicas.broadcast("interrupt").results_async(return_exceptions=True)

    asyncio.run_coroutine_threadsafe(ask(), asyncio.get_running_loop())


def _with_absolute_paths(args: ModelArgs) -> ModelArgs:
    """A cluster's workers run in another folder."""

    def found(name: str) -> str:
        return os.path.abspath(name) if os.path.exists(name) else name

    lora, cache = args.engine_args.lora, args.engine_args.prompt_cache
    return replace(
        args,
        model=found(args.model),
        engine_args=replace(
            args.engine_args,
            lora=lora and found(lora),
            prompt_cache=cache and cache.expanduser().absolute(),
        ),
        chat_template=args.chat_template and args.chat_template.expanduser().absolute(),
    )


@contextmanager
def _deployed(
    args: ModelArgs, count: int, log_level: str, options: dict[str, Any]
) -> Iterator[Any]:
    """Yields the replicas' handle. They get no route on Serve's own HTTP proxies."""
    from ray import serve

    from headrace.server.replicas.replica import Replica

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    logs = {"log_level": "WARNING", "enable_access_log": False}
    deployment = serve.deployment(
        Replica,
        num_replicas=count,
        max_ongoing_requests=2 * MAX_CONNECTIONS,  # each engine has a queue of its own
        max_constructor_retry_count=1,
        health_check_period_s=_HEALTH_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        request_router_config=_ROUTER,
        logging_config=logs,
        **options,
    )
    name = f"headrace-{secrets.token_hex(4)}"
    serve.start(proxy_location="Disabled", logging_config=logs)
    try:
        try:
            replicas = serve.run(deployment.bind(args, log_level), name=name, route_prefix=None)
        except RuntimeError as error:  # it ends with the replica's own error
            cause = str(error).strip().splitlines()[-1]
            raise HeadraceError(f"The replicas did not start. {cause}") from None
        yield replicas
    finally:
        serve.delete(name)

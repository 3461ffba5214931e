"""Runs the server as Ray Serve replicas.

Ray is imported inside the functions, since it is optional, and it reads its environment variables on import.
"""

import os
import signal
from importlib import import_module

from crispseg.models.errors import get_first_line
from crispseg.service.errors import StartupError, UsageError
from crispseg.service.logging_config import configure_logging, logger
from crispseg.service.processes.allocators import get_allocator_variables
from crispseg.service.processes.ports import find_free_port, format_url
from crispseg.service.ray_serve.placement import ReplicaPlacement, plan_placement
from crispseg.service.ray_serve.private_api import LOOPBACK_ONLY_VARIABLES, disable_dashboard_process
from crispseg.service.settings import Settings

LOCAL_CLUSTER_VARIABLES = LOOPBACK_ONLY_VARIABLES | {
    "RAY_AUTH_MODE": "token",  # for the one port that each replica opens on every interface regardless
    "RAY_USAGE_STATS_ENABLED": "0",
}
# Otherwise a proxy fills the replicas of its own node until they reject requests, while the others are idle.
ROUTING_VARIABLES = {"RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0", "RAY_SERVE_PROXY_PREFER_LOCAL_AZ_ROUTING": "0"}


def serve_with_ray(settings: Settings, address: str | None, min_replicas: int, max_replicas: int | None) -> None:
    """Serve on Ray until SIGTERM or SIGINT, then finish the accepted requests.

    `address` is that of a running cluster, or None to start a local one. `max_replicas` defaults to the number of
    GPUs, or of nodes. Raises `UsageError` for invalid arguments, and `StartupError` if Ray or a replica can't start.
    """
    if min_replicas < 1 or (max_replicas is not None and max_replicas < min_replicas):
        raise UsageError("--min-replicas must be at least 1, and --max-replicas at least --min-replicas")
    if settings.device not in (None, "cpu", "cuda"):
        raise UsageError("Ray assigns each replica its GPU: use --device cpu or cuda, and CUDA_VISIBLE_DEVICES")
    # In a cluster that is joined, the proxies may run on other machines, so a port can't be checked here.
    port = settings.port if address and settings.port else find_free_port(settings.host, settings.port)
    _import_ray(is_local_cluster=not address)
    import ray

    configure_logging(settings.log_level)
    _connect_to_cluster(address)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # after `ray.init`, which installs its own handler
    try:
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        placement = plan_placement(node_resources, settings.device, min_replicas, max_replicas)
        _serve_until_interrupted(settings, port, placement)
    except KeyboardInterrupt:
        pass
    finally:
        ray.shutdown()


def _import_ray(is_local_cluster: bool) -> None:
    os.environ["RAY_DEDUP_LOGS"] = "0"
    if is_local_cluster:
        os.environ.update(LOCAL_CLUSTER_VARIABLES)
    try:
        import_module("ray.serve")
    except ImportError:
        raise StartupError("serve-ray needs Ray: in crispseg's checkout, run pip install '.[ray]'") from None


def _connect_to_cluster(address: str | None) -> None:
    import ray

    try:
        with disable_dashboard_process():
            ray.init(
                address or "local",
                include_dashboard=False,
                logging_level="warning",
                runtime_env={"env_vars": ROUTING_VARIABLES | get_allocator_variables()},
            )
    except (ConnectionError, ValueError) as error:
        action = f"join Ray at {address}" if address else "start Ray"
        raise StartupError(f"can't {action}: {get_first_line(error)}") from None


def _serve_until_interrupted(settings: Settings, port: int, placement: ReplicaPlacement) -> None:
    from crispseg.service.ray_serve.application import check_serve_is_stopped, delete_application, deploy_application

    check_serve_is_stopped()
    replica_range = f"{placement.min_replicas} to {placement.max_replicas}"
    model_names = ", ".join(settings.get_models())
    logger.info(f"loading {model_names} on {placement.device}, as {replica_range} replicas")
    try:
        deploy_application(settings, port, placement)
        url = format_url(settings.host, port)
        logger.info(f"{model_names} is ready at {url}", extra={"url": url})
        while True:
            signal.pause()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        logger.info("stopping: finishing the accepted requests")
        delete_application()

"""Starting a private Ray on this machine, or joining a cluster.

Ray has no switch for some of this, so the extra names the version whose insides are patched here.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from headrace.errors import HeadraceError
from headrace.sizes import MIB

_OBJECT_STORE_BYTES = 128 * MIB  # only large request bodies pass through it
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    "RAY_AUTH_MODE": "token",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill replicas that keep their budgets
    "RAY_enable_metrics_collection": "0",  # their port would take no token
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # of Ray's, about itself
}


@contextmanager
def local_ray() -> Iterator[str]:
    """Yields its address. Ray reads its settings on import, so nothing may import it earlier."""
    os.environ.update(_QUIET, **_PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))
    from ray._private.node import Node

    with (
        TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True) as private_folder,
        # Even with the dashboard and usage statistics off, its process would ask cloud metadata
        # services where it runs.
        patch.object(Node, "start_api_server"),
        patch.object(Node, "start_monitor"),  # the autoscaler
        _connected(
            "Ray did not start",
            address="local",
            include_dashboard=False,
            num_cpus=0,  # Ray starts an idle process for each
            resources={"TPU": 0},  # or it might ask a metadata service about them
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=private_folder,
        ) as address,
    ):
        yield address


@contextmanager
def joined_ray(address: str) -> Iterator[str]:
    """This machine must be one of the cluster's nodes."""
    os.environ.update(_QUIET)
    from ray._private import services

    # To learn this machine's address, Ray would look up its route to a public name server.
    route_to = services.node_ip_address_from_perspective
    with (
        patch.object(services, "node_ip_address_from_perspective", lambda _: route_to(address)),
        _connected(f"Cannot join the Ray cluster at {address}", address=address),
    ):
        yield address


@contextmanager
def _connected(failure: str, **options: Any) -> Iterator[str]:
    import ray

    with ExitStack() as opened:
        opened.callback(ray.shutdown)
        try:
            context = ray.init(logging_level="warning", **options)
        except Exception as error:  # some of Ray's have no class of their own
            raise HeadraceError(f"{failure}. {' '.join(str(error).split())}") from None
        yield context.address_info["gcs_address"]


def listen_on_the_nodes_address() -> None:
    """Call in a replica's constructor. Serve then opens a port, by default on every interface."""
    from ray._common.network_utils import build_address
    from ray.serve._private import replica
    from ray.util import get_node_ip_address

    add_port, address = replica.add_port_to_grpc_server, build_address(get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)

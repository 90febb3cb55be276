"""Dask's scheduler, worker and client, set up to stay out of a measurement and off the network.

A fleet runs one sweep on several machines. `serve` is its scheduler, `join` makes a machine one of its hosts
by running a Dask worker, and the command that coordinates a sweep is a `connected` client.
"""

import asyncio
import contextlib
import functools
import logging
import platform
import secrets
import ssl
import warnings
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import dask
from distributed import Client, Scheduler, SchedulerPlugin, Security, Worker
from distributed.utils import get_ip
from filelock import FileLock, Timeout

from ovbench.features.fleet.endpoint import (
    AUTHORITY_FILE,
    CERTIFICATE_FILE,
    KEY_FILE,
    LOOPBACK,
    Endpoint,
    is_loopback,
    own_certificates,
)
from ovbench.features.fleet.release import own_release, require_same_release
from ovbench.features.fleet.worker import PROGRESS
from ovbench.host.files import scratch_folder
from ovbench.models.disk import cache_root, unwritable_cache
from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.progress import Progress
from ovbench.schema.text import excerpt, printable

CONNECT_TIMEOUT_S = 10
# Under this key, the scheduler's metadata has its versions.
_RELEASE_KEY = "ovbench-release"
_RESOURCE_PREFIX = "ovbench-host-"
_LONGEST_NAME = 64
_SETTINGS = {
    "scheduler.http.routes": [],
    "worker.http.routes": [],
    # Each of these would wake a host between 2 and 1,000 times a second while it measures.
    "worker.profile.enabled": False,
    "admin.system-monitor.gil.enabled": False,
    "admin.system-monitor.interval": "1h",
    "admin.tick.interval": "1h",
    "admin.tick.limit": "2h",
    "admin.tick.cycle": "1h",
    "diagnostics.nvml": False,
    "scheduler.worker-ttl": "60s",
    # Trials travel as events, of which the scheduler would keep the last 1,000 of every sweep.
    "admin.low-level-log-length": 10,
    "admin.large-graph-warning-threshold": "1TB",
}


@dataclass(frozen=True)
class Member:
    """A host, for as long as one `ovbench fleet join` lasts."""

    name: str
    resource: str
    """A Dask resource that only this host has, which ties a task to it. A rejoin gets a new resource."""


@contextlib.asynccontextmanager
async def connected(endpoint: Endpoint, release: dict[str, str]) -> AsyncIterator[Client]:
    """Connect to a scheduler. Refuse one that is not ovbench's, or whose versions are not `release`."""
    _configure_dask()
    client = Client(
        endpoint.address,
        security=_security(endpoint),
        timeout=CONNECT_TIMEOUT_S,
        asynchronous=True,
        set_as_default=False,
    )
    try:
        try:
            with warnings.catch_warnings(action="ignore"):
                await client
            scheduler_release = await client.get_metadata(_RELEASE_KEY, None)
        except (OSError, ImportError) as error:
            raise _connection_error(endpoint, error) from None
        if scheduler_release is None:
            raise InputError(
                f"{endpoint.address} is a Dask scheduler, but not one of ovbench.",
                "Start one with `ovbench fleet scheduler`.",
            )
        require_same_release(scheduler_release, release, "the scheduler")
        yield client
    finally:
        await client.close()


async def members(client: Client) -> list[Member]:
    """List the hosts that have joined.

    A worker that `dask worker` started does not count, since its nanny (Dask's supervising process) sets
    environment variables for threads and malloc, which change the speed.
    """
    try:
        identity = await client.scheduler.identity(n_workers=-1)
        workers = identity["workers"].values()
    except (OSError, AttributeError):
        workers = None
    if workers is None or client.status != "running":
        raise OvbenchError("the scheduler is gone.", "Start it, and join the hosts again.")
    hosts = []
    for worker in workers:
        for resource in worker["resources"]:
            if resource.startswith(_RESOURCE_PREFIX):
                hosts.append(Member(worker["name"], resource))
    return hosts


async def serve(endpoint: Endpoint, progress: Progress) -> None:
    """Run a scheduler until it is stopped."""
    release = own_release()
    with _server_settings(endpoint) as settings:
        scheduler = Scheduler(
            host=endpoint.host, port=endpoint.port, plugins=[_JoinLog(progress)], **settings
        )
        scheduler.http_server.stop()
        # At 0.0.0.0, Dask would name itself by its route to the internet, and warn in a lab that has none.
        scheduler.listen = functools.partial(scheduler.listen, default_host=LOOPBACK)
        try:
            await scheduler
        except (OSError, RuntimeError) as error:
            cause = error.__cause__ or error
            reason = getattr(cause, "strerror", None) or error
            raise InputError(
                f"cannot listen at {endpoint.address}: {reason}.",
                "Give an address of this machine, and a free port.",
            ) from None
        async with scheduler:
            scheduler.set_metadata([_RELEASE_KEY], release)
            progress.note(f"The scheduler listens at {scheduler.listen_address}")
            await scheduler.finished()


async def join(endpoint: Endpoint, name: str | None, progress: Progress) -> None:
    """Make this machine a host, by default under its own name. Raise once the connection has ended."""
    if name is None:
        name = platform.node()
    if not name.strip() or len(name) > _LONGEST_NAME or not name.isprintable():
        raise InputError(
            f'a host cannot be called "{excerpt(name)}".',
            f"Give --name 1 to {_LONGEST_NAME} visible characters.",
        )
    with _machine_lock():
        async with connected(endpoint, own_release()) as client:
            taken_names = [member.name for member in await members(client)]
            if name in taken_names:
                raise InputError(
                    f'a host called "{name}" has joined already.',
                    "Give this one another --name. If that was this host before a crash, wait two minutes.",
                )
        async with hosting(endpoint, name) as worker:
            worker.extensions[PROGRESS] = progress
            progress.note(f"{name} has joined {endpoint.address}")
            await worker.finished()
    raise OvbenchError("the connection to the scheduler has ended.", "Join again once it can be reached.")


@contextlib.asynccontextmanager
async def hosting(endpoint: Endpoint, name: str) -> AsyncIterator[Worker]:
    """Run the Dask worker of a host.

    It has no nanny, so its child processes have the environment variables that a local run would have.
    """
    with _server_settings(endpoint) as settings:
        # Listen only on the interface that leads to the scheduler.
        own_address = endpoint.host if is_loopback(endpoint.host) else get_ip(endpoint.host)
        async with Worker(
            endpoint.address,
            name=name,
            host=own_address,
            # With one thread, only one measurement runs at a time, even if two sweeps use this host.
            nthreads=1,
            resources={_RESOURCE_PREFIX + secrets.token_hex(8): 1},
            memory_limit=0,
            death_timeout=CONNECT_TIMEOUT_S,
            **settings,
        ) as worker:
            worker.http_server.stop()
            yield worker


@contextlib.contextmanager
def _server_settings(endpoint: Endpoint) -> Iterator[dict[str, Any]]:
    """Give the keyword arguments that a Dask scheduler and a Dask worker have in common."""
    _configure_dask()
    # Dask imports code from its working folder. The default one lies in a folder that another user may own.
    with scratch_folder() as private_folder:
        yield {
            "protocol": endpoint.scheme,
            "security": _security(endpoint),
            "local_directory": str(private_folder),
            # Dask always opens an HTTP port. It gets no pages, and is closed at once.
            "dashboard": False,
            "dashboard_address": f"{LOOPBACK}:0",
        }


class _JoinLog(SchedulerPlugin):  # type: ignore[misc]
    """A plugin that tells the scheduler's terminal which hosts join and leave."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._names: dict[str, str] = {}
        """The hosts' names, by the addresses of their workers."""

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        name = printable(str(scheduler.workers[worker].name))
        self._names[worker] = name
        self._progress.note(f"{name} has joined")

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: object) -> None:
        name = self._names.pop(worker, worker)
        self._progress.note(f"{name} has left")


@contextlib.contextmanager
def _machine_lock() -> Iterator[None]:
    """Hold a lock that keeps this machine from joining a fleet twice."""
    # The file is named after the machine, since several hosts may share a home directory.
    lock = FileLock(cache_root() / "locks" / f"fleet-{content_id(platform.node())}")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            "this machine has joined a fleet already, and two measurements at once would spoil both.",
            "End the other `ovbench fleet join` first. Only to try a fleet out, give each an OVBENCH_CACHE.",
        ) from None
    except OSError as error:
        raise unwritable_cache(error) from None
    try:
        yield
    finally:
        lock.release()


def _configure_dask() -> None:
    dask.config.set({f"distributed.{key}": value for key, value in _SETTINGS.items()})
    # Dask logs a traceback for each lost connection. We say what was lost, and what to do.
    for library in ("distributed", "distributed.client", "tornado", "tornado.application"):
        logging.getLogger(library).setLevel(logging.CRITICAL)


def _security(endpoint: Endpoint) -> Security:
    """Give Dask's TLS settings, in which every role uses the same certificate."""
    if endpoint.insecure:
        return Security(require_encryption=False)
    folder = endpoint.tls or own_certificates()
    files = {}
    for role in ("scheduler", "worker", "client"):
        files[f"tls_{role}_cert"] = str(folder / CERTIFICATE_FILE)
        files[f"tls_{role}_key"] = str(folder / KEY_FILE)
    return Security(require_encryption=True, tls_ca_file=str(folder / AUTHORITY_FILE), **files)


def _connection_error(endpoint: Endpoint, error: BaseException) -> InputError:
    """Explain a failure to connect to the scheduler, by its root cause."""
    cause = _root_cause(error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        return InputError(
            f"the certificate of {endpoint.address} is not accepted: {cause.verify_message}.",
            "Give the same --tls folder as the scheduler has; if it has none, be the user who started it.\n"
            "If the folder has expired, make a new one.",
        )
    if isinstance(cause, ConnectionRefusedError | asyncio.TimeoutError):
        return InputError(
            f"no scheduler answers at {endpoint.address}.",
            "Start one with `ovbench fleet scheduler`, or check the address and the firewall.",
        )
    return InputError(
        f"no connection to {endpoint.address}: {cause}.",
        "Check the address. If the scheduler has --tls, give the same folder here; if not, give none.",
    )


def _root_cause(error: BaseException) -> BaseException:
    while True:
        # Tornado keeps the cause of a closed stream in `real_error`.
        cause = error.__cause__ or getattr(error, "real_error", None)
        if not cause:
            return error
        error = cause

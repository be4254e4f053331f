"""Holds this process's one connection to Ray, which its pipelines share.

A connection that the user's own program made is used as it is, and is never shut down by omni.
"""

import logging
import os
import secrets
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omni_core.internals import ray_settings
from omni_core.plugin.errors import InputError, OmniError, summarize
from omni_core.runtime import threads
from omni_core.runtime.executors.placement import visible_cores

PRIVATE_CLUSTER = "local"
"""The address that starts a cluster for this process alone."""

WhileWaiting = Callable[[], object]
"""Is called now and then during a wait, which it may end by raising."""

_SHORTEST_POLL_SECONDS = 0.1
_LONGEST_POLL_SECONDS = 5
_POLLS_A_SECOND = 200  # For all waiting threads together, since each poll costs as much as a call.
_CONNECT_SECONDS = 10
_JOIN_SECONDS = 90
_AUTH_TOKEN = secrets.token_hex(32)  # Ray keeps the first that a process reads.
_CLUSTER_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_PRIVATE_ENVIRONMENT = {
    _CLUSTER_VARIABLE: "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",  # One for each core, and none would have our environment.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy process would starve the stages.
}


class DisconnectedError(OmniError):
    """Ray has been shut down in this process."""


class _OurConnection:
    """A connection that omni made.

    It lives on a thread of its own. Linux ends Ray's processes with the thread that started them,
    and on the main thread Ray would take SIGTERM over.
    """

    def __init__(self, address: str) -> None:
        self.address = address
        self.users = 0
        self._is_unwanted = threading.Event()
        ready: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._stay_connected, args=[ready], name="omni-ray", daemon=True
        )
        self._thread.start()
        try:
            # At a port that is not the head's, Ray keeps trying for many minutes.
            if address != PRIVATE_CLUSTER and not wait([ready], _JOIN_SECONDS).done:
                raise OmniError(
                    f"No Ray answers at {address} after {_JOIN_SECONDS} s. Give the head's own "
                    "port (6379 by default), not its dashboard's."
                )
            ready.result()
        except BaseException:
            self._is_unwanted.set()
            raise

    def close(self) -> None:
        self._is_unwanted.set()
        self._thread.join()

    def _stay_connected(self, ready: Future[None]) -> None:
        with ExitStack() as cleanup:
            try:
                _connect(self.address, cleanup)
            except BaseException as error:
                cleanup.close()
                ready.set_exception(error)
            else:
                ready.set_result(None)
                self._is_unwanted.wait()


class _CallGuard:
    """Keeps calls to Ray apart from its shutdown.

    Ray may crash if it is shut down during a call, and starts anew if it is called afterwards.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open_calls = 0
        self._is_shutting_down = False

    def __enter__(self) -> None:
        with self._changed:
            if self._is_shutting_down or not sys.modules["ray"].is_initialized():
                raise DisconnectedError("Ray has been shut down")
            self._open_calls += 1

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._open_calls -= 1
            self._changed.notify_all()

    @property
    def poll_seconds(self) -> float:
        """Is how long one wait should block. It grows with the number of threads that wait."""
        seconds = self._open_calls / _POLLS_A_SECOND
        return min(max(seconds, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)

    def shut_down(self) -> None:
        with self._changed:
            self._is_shutting_down = True
            self._changed.wait_for(lambda: not self._open_calls, 3 * _LONGEST_POLL_SECONDS)
            try:
                sys.modules["ray"].shutdown()
            finally:
                self._is_shutting_down = False


calling_ray = _CallGuard()
"""Hold this around every call to Ray."""

_connection_lock = threading.Lock()
_our_connection: _OurConnection | None = None


@contextmanager
def connected(address: str | None) -> Iterator[Mapping[str, str]]:
    """Keeps this process connected to Ray, and gives the environment that its actors need."""
    if find_spec("ray") is None:
        raise InputError("Ray is not installed. Install `omni-core[ray]`, or use `mp` workers.")
    connection = _acquire(address)
    try:
        is_private = connection is not None and connection.address == PRIVATE_CLUSTER
        yield {"HOME": str(Path.home())} if is_private else {}
    finally:
        if connection is not None:
            _release(connection)


def driver_address() -> str:
    """Returns the address at which the other nodes reach this one."""
    with calling_ray:
        return str(sys.modules["ray"].util.get_node_ip_address())


def call_blocking(function: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
    """Calls a function of Ray's that waits, in such a way that a signal still ends us cleanly.

    While it waits, Ray runs the main thread's signal handlers itself, and turns their `SystemExit`
    into an exit with status 1. So the main thread waits in Python for another that makes the call.
    """

    def call() -> Any:
        with calling_ray:
            return function(*arguments, **keywords)

    if threading.current_thread() is threading.main_thread():
        return threads.submit(call).result()
    return call()


def fetch(
    reference: Any, while_waiting: WhileWaiting | None = None, expected_seconds: float = 0
) -> Any:
    """Returns an object, as `ray.get` does. It first polls after `expected_seconds`."""
    ray = sys.modules["ray"]
    while True:
        try:
            timeout = expected_seconds + calling_ray.poll_seconds
            return call_blocking(ray.get, reference, timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            expected_seconds = 0
        if while_waiting is not None:
            while_waiting()


def _acquire(address: str | None) -> _OurConnection | None:
    """Connects if necessary. It returns None if the connection is the user's own."""
    global _our_connection
    with _connection_lock:
        ray = sys.modules.get("ray")
        if ray is not None and ray.is_initialized():
            names = {ray.get_runtime_context().gcs_address}
            if _our_connection is not None:
                names.add(_our_connection.address)
            if address not in (None, "auto", *names):
                raise InputError(
                    f"This process is connected to the Ray at {min(names)}, so it cannot use "
                    f"{address}. Leave `ray_address` out."
                )
        else:
            address = address or os.environ.get("RAY_ADDRESS") or PRIVATE_CLUSTER
            _our_connection = _OurConnection(address)
        if _our_connection is not None:
            _our_connection.users += 1
        return _our_connection


def _release(connection: _OurConnection) -> None:
    global _our_connection
    with _connection_lock:
        connection.users -= 1
        if not connection.users and connection is _our_connection:
            _our_connection = None
            connection.close()


def _connect(address: str, cleanup: ExitStack) -> None:
    is_private = address == PRIVATE_CLUSTER
    options: dict[str, Any] = {}
    environment = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}
    if is_private:
        environment |= _PRIVATE_ENVIRONMENT | _private_home(cleanup)
        options = {"include_dashboard": False, "num_cpus": len(visible_cores())}
        options |= ray_settings.loopback_options()
    elif address != "auto":
        _check_reachable(address)
    with _environment_set(environment):
        ray = import_module("ray")
        if is_private and ray_settings.allows_other_machines():
            raise InputError(
                "Ray was imported before omni could keep it to this machine. Call `ray.init` "
                f"first, give `ray_address`, or start Python with {_CLUSTER_VARIABLE}=0."
            )
        if "RAY_ENABLE_UV_RUN_RUNTIME_ENV" not in os.environ:
            ray_settings.disable_uv_upload()
        cleanup.callback(calling_ray.shut_down)
        try:
            # Ray would print its own messages to stdout, where only results go.
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:
            what = "start Ray" if is_private else f"join the Ray cluster at {address}"
            message = f"Could not {what} ({summarize(error)}). See docs/reference/ray.md."
            raise OmniError(message) from error


def _private_home(cleanup: ExitStack) -> dict[str, str]:
    """Makes a home folder for a private cluster, and returns the variables that select it."""
    home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="omni-ray-")))
    # Unless it finds this file at home, Ray asks the clouds' metadata services where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    if not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        # Actors get the user's own home, where they would not find a token that Ray made in this.
        saved = Path.home() / ".ray/auth_token"
        environment["RAY_AUTH_TOKEN"] = (
            saved.read_text().strip() if saved.is_file() else _AUTH_TOKEN
        )
    return environment


def _check_reachable(address: str) -> None:
    """Raises at once if nothing listens there. Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(
            f"The Ray address must be the head's HOST:PORT, `auto` or `{PRIVATE_CLUSTER}`, not "
            f"{address!r}."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise OmniError(
            f"No Ray answers at {address} ({summarize(error)}). Start it, or check --ray-address."
        ) from error


@contextmanager
def _environment_set(environment: Mapping[str, str]) -> Iterator[None]:
    """Sets these variables for a while, so that the processes that Ray starts inherit them."""
    earlier = {name: os.environ[name] for name in environment if name in os.environ}
    os.environ.update(environment)
    try:
        yield
    finally:
        for name in environment.keys() - earlier.keys():
            del os.environ[name]
        os.environ.update(earlier)

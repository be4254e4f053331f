"""This process's one connection to Ray, which its pipelines share. We end only what we began."""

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

from omni_core.plugin.errors import InputError, OmniError, summarize
from omni_core.runtime.executors.placement import visible_cores
from omni_core.runtime.supervisor import in_background

PRIVATE = "local"

_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.1, 5
_POLLS_A_SECOND = 200  # In all, since each costs as much as a call.
_CONNECT_SECONDS = 10
_JOIN_SECONDS = 90
_TOKEN = secrets.token_hex(32)  # Ray keeps the first that a process reads.
_ONE_MACHINE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_PRIVATE_ENVIRONMENT = {
    _ONE_MACHINE: "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",  # One for each core, and none would have our environment.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy process would starve the stages.
}


class DisconnectedError(OmniError):
    pass


class _Own:
    """A connection that we made. It has a thread, since Linux ends Ray's processes with the
    thread that started them, and since on the main one Ray would take SIGTERM over."""

    def __init__(self, address: str) -> None:
        self.address, self.users = address, 0
        self._unwanted = threading.Event()
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._hold, args=[ready], name="omni-ray")
        self._thread.daemon = True
        self._thread.start()
        try:
            # At a port that is not the head's, Ray keeps trying for many minutes.
            if address != PRIVATE and not wait([ready], _JOIN_SECONDS).done:
                raise OmniError(
                    f"No Ray answers at {address} after {_JOIN_SECONDS} s. Give the head's own "
                    "port (6379 by default), not its dashboard's."
                )
            ready.result()
        except BaseException:
            self._unwanted.set()
            raise

    def close(self) -> None:
        self._unwanted.set()
        self._thread.join()

    def _hold(self, ready: Future[None]) -> None:
        with ExitStack() as held:
            try:
                _connect(self.address, held)
            except BaseException as error:
                held.close()
                ready.set_exception(error)
            else:
                ready.set_result(None)
                self._unwanted.wait()


class _Calls:
    """Ray may crash if it is shut down during a call, and starts anew if it is called after."""

    def __init__(self) -> None:
        self._changed, self._count, self._is_ending = threading.Condition(), 0, False

    def __enter__(self) -> None:
        with self._changed:
            if self._is_ending or not sys.modules["ray"].is_initialized():
                raise DisconnectedError("Ray has been shut down")
            self._count += 1

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._count -= 1
            self._changed.notify_all()

    @property
    def poll_seconds(self) -> float:
        return min(max(self._count / _POLLS_A_SECOND, _POLL_SECONDS), _LONGEST_POLL_SECONDS)

    def end(self) -> None:
        with self._changed:
            self._is_ending = True
            self._changed.wait_for(lambda: not self._count, 3 * _LONGEST_POLL_SECONDS)
            try:
                sys.modules["ray"].shutdown()
            finally:
                self._is_ending = False


calling = _Calls()
"""Held around every call of Ray's."""
_lock = threading.Lock()
_own: list[_Own] = []


@contextmanager
def joined(address: str | None) -> Iterator[Mapping[str, str]]:
    """Gives the environment that actors need on this connection."""
    if find_spec("ray") is None:
        raise InputError("Ray is not installed. Install `omni-core[ray]`, or use `mp` workers.")
    with _lock:
        if (ray := sys.modules.get("ray")) and ray.is_initialized():
            names = {ray.get_runtime_context().gcs_address, *(own.address for own in _own)}
            if address not in (None, "auto", *names):
                raise InputError(
                    f"This process is connected to the Ray at {min(names)}, so it cannot use "
                    f"{address}. Leave `ray_address` out."
                )
        else:
            _own[:] = [_Own(address or os.environ.get("RAY_ADDRESS") or PRIVATE)]
        if own := next(iter(_own), None):
            own.users += 1
    try:
        yield {"HOME": str(Path.home())} if own and own.address == PRIVATE else {}
    finally:
        with _lock:
            if own:
                own.users -= 1
                if not own.users and own in _own:
                    _own.pop().close()


def own_address() -> str:
    """At which the other nodes reach this one."""
    with calling:
        return str(sys.modules["ray"].util.get_node_ip_address())


def waiting(function: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
    """Calls a function of Ray's that waits, in such a way that a signal still ends us cleanly.

    While it waits, Ray runs the main thread's signal handlers itself, and turns their `SystemExit`
    into an exit with status 1. So the main thread waits in Python for another that makes the call.
    """

    def call() -> Any:
        with calling:
            return function(*arguments, **keywords)

    if threading.current_thread() is threading.main_thread():
        return in_background(call, "omni-ray-call").result()
    return call()


def fetch(reference: Any, meanwhile: Callable[[], object] = bool, due: float = 0) -> Any:
    """`ray.get`, which `meanwhile` may end by raising. It is `due` in so many seconds."""
    ray = sys.modules["ray"]
    while True:
        try:
            return waiting(ray.get, reference, timeout=due + calling.poll_seconds)
        except ray.exceptions.GetTimeoutError:
            due = 0
        meanwhile()


def _connect(address: str, held: ExitStack) -> None:
    options: dict[str, Any] = {}
    environment = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}
    if address == PRIVATE:
        environment |= _PRIVATE_ENVIRONMENT | _private_home(held)
        options = {"include_dashboard": False, "num_cpus": len(visible_cores())}
        options["_node_ip_address"] = "127.0.0.1"
    elif address != "auto":
        _knock(address)
    with _set(environment):
        ray = import_module("ray")
        if address == PRIVATE and ray._private.ray_constants.ENABLE_RAY_CLUSTER:
            raise InputError(
                "Ray was imported before omni could keep it to this machine. Call `ray.init` "
                f"first, give `ray_address`, or start Python with {_ONE_MACHINE}=0."
            )
        if "RAY_ENABLE_UV_RUN_RUNTIME_ENV" not in os.environ:
            # Under `uv run`, Ray would upload the whole current folder to the cluster. It reads
            # that variable as it is imported, which the user's program may have done already.
            ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        held.callback(calling.end)
        try:
            # Ray would print its own messages to stdout, where only results go.
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:
            what = "start Ray" if address == PRIVATE else f"join the Ray cluster at {address}"
            raise OmniError(f"Could not {what} ({summarize(error)}). See docs/ray.md.") from error


def _private_home(held: ExitStack) -> dict[str, str]:
    """Unless it finds this file at home, Ray asks the clouds' metadata services where it runs."""
    home = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="omni-ray-")))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    if not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        # Actors get the user's own home, where they would not find a token that Ray made in this.
        saved = Path.home() / ".ray/auth_token"
        environment["RAY_AUTH_TOKEN"] = saved.read_text().strip() if saved.is_file() else _TOKEN
    return environment


def _knock(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(
            f"The Ray address must be the head's HOST:PORT, `auto` or `{PRIVATE}`, not {address!r}."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise OmniError(
            f"No Ray answers at {address} ({summarize(error)}). Start it, or check --ray-address."
        ) from error


@contextmanager
def _set(environment: Mapping[str, str]) -> Iterator[None]:
    """Ray's processes take theirs from ours."""
    earlier = {name: os.environ[name] for name in environment if name in os.environ}
    os.environ.update(environment)
    try:
        yield
    finally:
        for name in environment.keys() - earlier.keys():
            del os.environ[name]
        os.environ.update(earlier)

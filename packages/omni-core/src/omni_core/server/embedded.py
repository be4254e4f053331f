"""Provides `serve`, which runs the server inside a Python program."""

import asyncio
import os
from contextlib import ExitStack
from typing import Any

from omni_core.api import InputError
from omni_core.config import private_log
from omni_core.config.deploy.several import SeveralModels, one_or_several
from omni_core.config.server import ServerSettings, server_settings
from omni_core.plugin.errors import unknown
from omni_core.runtime.async_omni import AsyncOmni
from omni_core.runtime.omni import Omni, name_of_model, pipeline_of, sources_of
from omni_core.server import lifetime, logs
from omni_core.server.model_names import served_names
from omni_core.server.service import Service
from omni_core.server.sockets import bind


def serve(model: Any = None, **settings: Any) -> None:
    """Serves an `Omni`, or whatever `Omni` takes, such as a loaded pipeline, as `omni serve` does.

    A list of models is served as by `omni serve A B C`, each under its own name.

    The settings are the server's flags with underscores, such as `port`, and `Omni`'s arguments.
    It returns after SIGTERM or Ctrl-C, or once the `Omni` is closed, which is how to stop a server
    that runs on another thread.
    """
    if isinstance(model, list | tuple):
        model = one_or_several(model)
    _check_caller(model)
    fields = ServerSettings.model_fields
    flags = {name: settings.pop(name) for name in fields if name in settings}
    for name, value in flags.items():
        if fields[name].default == () and isinstance(value, str):  # Its flag may be repeated.
            flags[name] = (value,)
    checked = server_settings(flags, os.environ)
    if isinstance(model, Omni):
        _check_running(model, settings, checked)
    elif isinstance(model, SeveralModels):
        _check_several(model, checked)
    with bind(checked) as listener, ExitStack() as stack:
        stack.enter_context(logs.configured(debug=False))
        if not checked.log_prompts:
            stack.enter_context(private_log.within_a_program())
        omni = model if isinstance(model, Omni) else stack.enter_context(Omni(model, **settings))
        pipeline_of(omni).start_serving()
        lifetime.serve(Service(omni, checked, *sources_of(omni)), listener, owns_process=False)


def _check_caller(model: Any) -> None:
    """Refuses, before any model loads, what the server's own event loop cannot run beside."""
    if isinstance(model, AsyncOmni):
        raise InputError("`serve` runs its own event loop. Give it an Omni, and not an AsyncOmni.")
    try:
        asyncio.get_running_loop()
    except RuntimeError:  # No loop runs on this thread.
        return
    raise InputError(
        "`serve` cannot run inside an event loop, such as a notebook's. Start it with "
        "`threading.Thread(target=serve, args=[omni]).start()`, and close the Omni to stop it."
    )


def _check_several(models: SeveralModels, settings: ServerSettings) -> None:
    if any(isinstance(model, Omni | AsyncOmni) for model in models):
        raise InputError("A running Omni is served alone. In a list, give its model in its place.")
    served_names([name_of_model(model) for model in models], settings)


def _check_running(omni: Omni, others: dict[str, Any], settings: ServerSettings) -> None:
    """Refuses what it is too late for, now that the `Omni` has started."""
    for name in others:
        raise unknown("server setting", name, ServerSettings.model_fields)
    has_workers = not all(stage.in_process for stage in pipeline_of(omni).deployment.stages)
    if has_workers and not settings.log_prompts:
        raise InputError(
            "This Omni's worker processes have started, and may log what clients send. Give its "
            "arguments to `serve` itself, or accept that with `log_prompts=True`."
        )

"""Provides `serve`, which runs the server inside a Python program."""

import os
from contextlib import ExitStack
from typing import Any

from omni_core.config import private_log
from omni_core.config.server import ServerSettings, server_settings
from omni_core.plugin.errors import unknown
from omni_core.runtime.omni import Omni, pipeline_of, sources_of
from omni_core.server import lifetime, logs
from omni_core.server.service import Service
from omni_core.server.sockets import bind


def serve(model: Any, **settings: Any) -> None:
    """Serves an `Omni`, or whatever `Omni` takes, such as a loaded pipeline, as `omni serve` does.

    It returns after SIGTERM or Ctrl-C, or once the `Omni` is closed, which is how to stop a server
    on another thread. The settings are the server's flags with underscores, such as `port`.
    """
    fields = ServerSettings.model_fields
    for name, value in settings.items():
        if name not in fields:
            raise unknown("server setting", name, fields)
        if fields[name].default == () and isinstance(value, str):
            settings[name] = (value,)
    checked = server_settings(settings, os.environ)
    with bind(checked) as listener, ExitStack() as stack:
        logs.configure(debug=False)
        if not checked.log_prompts:
            private_log.request()
        omni = model if isinstance(model, Omni) else stack.enter_context(Omni(model))
        pipeline_of(omni).start_serving()
        lifetime.serve(Service(omni, checked, *sources_of(omni)), listener, owns_process=False)

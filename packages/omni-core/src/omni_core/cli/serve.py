"""Runs `omni serve`."""

import os
from argparse import Namespace

from omni_core.cli.generate import quiet_libraries
from omni_core.cli.settings import settings_of
from omni_core.config import private_log
from omni_core.config.deploy.several import one_or_several
from omni_core.config.server import server_settings
from omni_core.server import logs
from omni_core.server.model_names import served_names
from omni_core.server.sockets import bind


def run(arguments: Namespace) -> int:
    """Loads the models and serves them until the server has drained. Returns the exit status."""
    # Whatever can be refused without torch is refused first.
    stage_settings = settings_of(arguments)
    settings = server_settings(vars(arguments), os.environ)
    if len(arguments.model) > 1:
        served_names(arguments.model, settings)
    with bind(settings) as listener, logs.configured(arguments.debug):
        if not settings.log_prompts:
            private_log.request()
        if not arguments.debug:
            quiet_libraries()

        from omni_core.api import Request
        from omni_core.runtime.omni import CommandOmni
        from omni_core.server.lifetime import serve
        from omni_core.server.service import Service

        model, deploy = one_or_several(arguments.model), arguments.deploy
        with CommandOmni(model, stage_settings, Request(seed=0), deploy, served=True) as omni:
            only_model = model if isinstance(model, str) else None
            serve(Service(omni, settings, only_model, deploy), listener)
    return 0

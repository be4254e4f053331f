"""`omni serve`."""

import os
from argparse import Namespace

from omni_core.cli.generate import quiet_libraries
from omni_core.cli.settings import settings_of
from omni_core.config import private_log
from omni_core.config.server import server_settings
from omni_core.server import logs
from omni_core.server.sockets import bind


def run(arguments: Namespace) -> int:
    # Whatever can be refused without torch is refused first.
    settings, own = settings_of(arguments), server_settings(vars(arguments), os.environ)
    with bind(own) as listener:
        logs.configure(arguments.debug)
        if not own.log_prompts:
            private_log.request()
        if not arguments.debug:
            quiet_libraries()

        from omni_core.api import Request
        from omni_core.runtime.omni import Omni
        from omni_core.server.lifetime import serve
        from omni_core.server.service import Service

        model, deploy = arguments.model, arguments.deploy
        with Omni._for_command(model, settings, Request(seed=0), deploy, served=True) as omni:
            serve(Service(omni, own, model, deploy), listener)
    return 0

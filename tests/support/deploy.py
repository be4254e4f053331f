"""Resolves deploy files for the installed backends, with no model and no hardware."""

from functools import cache
from pathlib import Path

from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.plugin import Host
from omni_core.plugin.discovery import discover

FIXTURES = Path(__file__).parents[1] / "config/fixtures"


@cache
def backends():
    return {candidate.name: candidate.record for candidate in discover(Host())}


def resolved(deploy=None, model=None, on="cuda", count=None, command_line=False, **arguments):
    """A model's name is its kinds, joined by "+". Text with a colon is written to a.yaml."""
    if isinstance(deploy, str) and ":" in deploy:
        Path("a.yaml").write_text(deploy)
        deploy = "a.yaml"
    return resolve_deployment(
        model,
        deploy,
        arguments,
        backends()[on],
        kinds_of=lambda model, revision: model.split("+"),
        device_count=count,
        command_line=command_line,
    )


def one(keys="", model="text", **rest):
    """The stage of a file whose keys start on line 3."""
    body = "".join(f"    {line}\n" for line in keys.splitlines())
    (stage,) = resolved(f"stages:\n  - stage_id: 0\n{body}", model, **rest).stages
    return stage

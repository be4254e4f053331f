"""Resolves deploy files for the installed backends, with no model and no hardware."""

import importlib
import shutil
import sys
from functools import cache
from pathlib import Path

from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.config.keys import warn_once
from omni_core.plugin import Host
from omni_core.plugin.discovery import discover
from omni_core.plugin.families import family_table, installed_families

FIXTURES = Path(__file__).parents[1] / "config/fixtures"


@cache
def backends():
    return {candidate.name: candidate.record for candidate in discover(Host())}


def resolved(deploy=None, model=None, on="cuda", count=None, command_line=False, **arguments):
    """A model's name is its kinds, joined by "+". Text with a colon is written to a.yaml.

    `on` is an installed backend's name, or any backend's record.
    """
    if isinstance(deploy, str) and ":" in deploy:
        Path("a.yaml").write_text(deploy)
        deploy = "a.yaml"
    return resolve_deployment(
        model,
        deploy,
        arguments,
        backends()[on] if isinstance(on, str) else on,
        kinds_of=lambda model, revision: model.split("+"),
        device_count=count,
        command_line=command_line,
    )


def one(keys="", model="text", **rest):
    """The stage of a file whose keys start on line 3."""
    body = "".join(f"    {line}\n" for line in keys.splitlines())
    (stage,) = resolved(f"stages:\n  - stage_id: 0\n{body}", model, **rest).stages
    return stage


def family_source(name, body="", **changes):
    """A module whose FAMILY has these fields, given as source text. HERE is its folder."""
    fields = {"name": repr(name), "contract": "'1.4'", "title": repr(name.title())} | changes
    arguments = ", ".join(f"{key}={value}" for key, value in fields.items())
    return f"""
from pathlib import Path
from omni_core.plugin import Family, Recipe, model_config
HERE = Path(__file__).parent
{body}
FAMILY = Family({arguments})
"""


def installing_families(tmp_path, monkeypatch):
    """The body of a fixture that installs a one-module distribution, NAME-family, for each call."""
    site = tmp_path / "families"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    modules = []

    def forget():
        importlib.invalidate_caches()
        for cached in (installed_families, family_table, warn_once):
            cached.cache_clear()

    def install(name, source, files=None, more_entry_points=""):
        module = f"{name}_family"
        info = site / f"{module}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}-family\nVersion: 1\n")
        entry_points = f"[omni.families]\n{name} = {module}:FAMILY\n{more_entry_points}"
        (info / "entry_points.txt").write_text(entry_points)
        for file_name, text in {f"{module}.py": source, **(files or {})}.items():
            (site / file_name).write_text(text)
        modules.append(module)
        forget()

    yield install
    shutil.rmtree(site)
    for module in modules:
        sys.modules.pop(module, None)
    forget()

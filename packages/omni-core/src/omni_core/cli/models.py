"""`omni models`. It reads only the files that ship with omni."""

import json
import tomllib
from argparse import Namespace
from importlib import resources
from typing import Any

import yaml

from omni_core.config.deploy.documents import recipes
from omni_core.plugin import Host

_OTHERS = (
    "Give a recipe's name as MODEL, or run it on another checkpoint: FOLDER --deploy RECIPE.\n"
    "Other diffusers pipelines and causal language models need no recipe: give an id or a folder."
)


def run(arguments: Namespace) -> int:
    families = listing(Host())
    if arguments.json:
        print(json.dumps({"families": families}, indent=2))
        return 0
    for family in families:
        print(family["title"])
        for recipe in family["recipes"]:
            print(f"  {recipe['name']:19}{recipe['summary']}")
            print(f"  {'':19}{', '.join(recipe['models'])}")
            if missing := ",".join(recipe["missing_extras"]):
                print(f"  {'':19}To run it, install `omni-core[{missing}]`.")
    print(f"\n{_OTHERS}")
    return 0


def listing(host: Host) -> list[dict[str, Any]]:
    table = tomllib.loads((resources.files("omni_core") / "recipes/families.toml").read_text())
    absent = {extra for extra, package in table["extras"].items() if not host.version(package)}

    def recipe(name: str, extras: list[str]) -> dict[str, Any]:
        text = recipes()[name].read_text(encoding="utf-8")
        return {
            "name": name,
            "summary": text.partition("\n")[0].removeprefix("# "),
            "models": list(dict.fromkeys(own["model"] for own in yaml.safe_load(text)["stages"])),
            "extras": extras,
            "missing_extras": [extra for extra in extras if extra in absent],
        }

    return [
        {
            "name": name,
            "title": own["title"],
            "recipes": [recipe(*entry) for entry in own["recipes"].items()],
        }
        for name, own in table["families"].items()
    ]

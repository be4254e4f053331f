"""`omni models` lists the installed families and their recipes. It imports no torch."""

import json
from argparse import Namespace
from typing import Any

import yaml

from omni_core.plugin import Host, Recipe
from omni_core.plugin.families import installed_families

_FOOTER = (
    "Give a recipe's name as MODEL, or run it on another checkpoint: FOLDER --deploy RECIPE.\n"
    "Other diffusers pipelines and causal language models need no recipe: give an id or a folder."
)


def run(arguments: Namespace) -> int:
    """Prints the listing, as a table or as JSON."""
    families = listing(Host())
    if arguments.json:
        print(json.dumps({"families": families}, indent=2))
        return 0
    for family in families:
        print(family["title"])
        for recipe in family["recipes"]:
            print(_row(recipe["name"], recipe["summary"]))
            print(_row("", ", ".join(recipe["models"])))
            missing = ",".join(recipe["missing_extras"])
            if missing:
                print(_row("", f"To run it, install `{family['package']}[{missing}]`."))
    print(f"\n{_FOOTER}")
    return 0


def listing(host: Host) -> list[dict[str, Any]]:
    """Describes each family that has a recipe."""
    return [
        {
            "name": family.record.name,
            "title": family.record.title,
            "package": family.package,
            "recipes": [_describe(recipe, host) for recipe in family.record.recipes],
        }
        for family in installed_families()
        if family.record.recipes
    ]


def _row(name: str, text: str) -> str:
    return f"  {name:18} {text}"


def _describe(recipe: Recipe, host: Host) -> dict[str, Any]:
    text = recipe.path.read_text(encoding="utf-8")
    models = [stage["model"] for stage in yaml.safe_load(text)["stages"] if "model" in stage]
    return {
        "name": recipe.name,
        "summary": text.partition("\n")[0].removeprefix("# "),
        "models": list(dict.fromkeys(models)),
        "extras": list(recipe.extras),
        "missing_extras": [
            extra for extra, distribution in recipe.extras.items() if not host.version(distribution)
        ],
    }

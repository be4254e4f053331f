"""Prints the manual's reference tables, or rewrites them in Markdown files.

    python -m omni_core.cli.tables                  prints every table, between its markers
    python -m omni_core.cli.tables FILE...          rewrites the marked regions of these files
    python -m omni_core.cli.tables --check FILE...  fails if any of those regions is out of date

A region runs from a line `<!-- table: NAME -->` to a line `<!-- end -->`.
"""

import argparse
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from pydantic.fields import FieldInfo

from omni_core.config import keys
from omni_core.config.defaults import STAGE_GROUP
from omni_core.config.deploy import schema
from omni_core.config.server import ServerSettings, flag_of, metavar_of
from omni_core.options.http import HttpRule, http_rule_of
from omni_core.options.model import Options
from omni_core.options.request import RequestOptions
from omni_core.options.wording import describe_default, describe_values
from omni_core.plugin.errors import InputError, unknown
from omni_core.plugin.families import installed_families

_START = re.compile(r"^<!-- table: (\S+) -->$", re.MULTILINE)
_END = re.compile(r"^<!-- end -->$", re.MULTILINE)
_SERVER_LIMITS = {
    "steps": "--max-steps",
    "schedule": "--max-steps",
    "frames": "--max-frames",
    "seconds": "--max-frames` or `--max-audio-seconds",
    "pixels": "--max-pixels",
    "side": "--max-pixels",
    "samples": "--max-n",
}
_UPLOADS = {
    "image": "an upload",
    "images": "uploads",
    "audio": "an upload",
    "video": "an upload",
    "files": "uploads",
    "lora": "a name in `--lora-dir`",
}


def all_tables() -> dict[str, str]:
    """Returns every table by its name. It imports the stages, to ask them for their options."""
    tables = {f"options/{name}": _options_table(model) for name, model in _option_models().items()}
    tables["server"] = _server_table()
    tables["deploy/file"] = _keys_table(schema.DeployFile.model_fields)
    tables["deploy/stage"] = _keys_table(_keys_of_every_stage())
    tables["deploy/parallel_config"] = _keys_table(keys.ParallelConfig.model_fields)
    tables["deploy/connector"] = _keys_table(schema.ConnectorEntry.model_fields)
    tables["deploy/duplex_session"] = _keys_table(schema.DuplexSession.model_fields)
    for kind, rules in keys.KINDS.items():
        if rules.keys.model_fields:
            tables[f"deploy/{kind}"] = _keys_table(rules.keys.model_fields)
    for key_model in keys.family_key_models():
        name = f"deploy/{key_model.family.record.name}/{key_model.kind}"
        tables[name] = _keys_table(key_model.fields)
    return tables


def rewrite(markdown: str, tables: Mapping[str, str]) -> str:
    """Returns a page with the content of each marked region replaced by its table.

    Raises:
        InputError: A region names no table, or has no end.
    """
    # Splitting on a pattern with a group gives the text before, and then names and texts in turn.
    page, *regions = _START.split(markdown)
    for name, rest in zip(regions[::2], regions[1::2], strict=True):
        if name not in tables:
            raise unknown("table", name, tables)
        end = _END.search(rest)
        if end is None:
            raise InputError(f"The table {name!r} has no end. Add a line `<!-- end -->`.")
        page += _region(name, tables[name]) + rest[end.end() :]
    return page


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns 1 if a table is out of date or 2 for bad input."""
    parser = argparse.ArgumentParser(
        prog="python -m omni_core.cli.tables",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--check", action="store_true", help="change nothing")
    arguments = parser.parse_args(argv)
    if arguments.check and not arguments.files:
        parser.error("--check needs the files to check")
    tables = all_tables()
    if not arguments.files:
        print("\n\n".join(_region(name, table) for name, table in tables.items()))
    status = 0
    for path in arguments.files:
        try:
            current = path.read_text(encoding="utf-8")
            updated = rewrite(current, tables)
            if updated != current and not arguments.check:
                path.write_text(updated, encoding="utf-8")
        except (OSError, UnicodeError, InputError) as error:
            print(f"{path}: {error}", file=sys.stderr)
            return 2
        if updated != current and arguments.check:
            print(f"{path} is out of date. Run `{parser.prog} {path}`.", file=sys.stderr)
            status = 1
    return status


def _option_models() -> dict[str, type[Options]]:
    """Returns the options of omni's own stages by kind, and of the families' by name and kind."""
    stages = {
        entry.name: entry.load()
        for entry in metadata.entry_points(group=STAGE_GROUP)
        if entry.dist is not None and entry.dist.name == "omni-core"
    }
    for family in installed_families():
        for kind, reference in family.record.stages.items():
            stages[f"{family.record.name}/{kind}"] = family.load(reference)
    models: dict[str, type[Options]] = {"request": RequestOptions}
    for name, stage in stages.items():
        model = getattr(stage, "options_model", None)
        if model is not None:
            models[name] = model
    return models


def _keys_of_every_stage() -> dict[str, FieldInfo]:
    """Returns the keys of a stage that are in no table of a kind's or a family's."""
    elsewhere = {*keys.ParallelConfig.model_fields, *keys.family_keys()}
    for rules in keys.KINDS.values():
        elsewhere.update(rules.keys.model_fields)
    return {name: field for name, field in schema.stage_keys().items() if name not in elsewhere}


def _options_table(model: type[Options]) -> str:
    rows = [
        [*_row(name, field), _describe_http_rule(http_rule_of(field))]
        for name, field in model.declared().items()
    ]
    return _markdown(["Option", "Meaning", "Takes", "Default", "Over HTTP"], rows)


def _keys_table(fields: Mapping[str, FieldInfo]) -> str:
    rows = [_row(field.alias or name, field) for name, field in fields.items()]
    return _markdown(["Key", "Meaning", "Takes", "Default"], rows)


def _server_table() -> str:
    rows = []
    for name, field in ServerSettings.model_fields.items():
        metavar = metavar_of(field)
        usage = f"{flag_of(name)} {metavar}" if metavar else flag_of(name)
        repeats = ". It may be repeated" if field.default == () else ""
        default = describe_default(field) if metavar else None
        rows.append([f"`{usage}`", f"{field.description}{repeats}", default or ""])
    return _markdown(["Flag", "Meaning", "Default"], rows)


def _row(name: str, field: FieldInfo) -> list[str]:
    default = describe_default(field) or ""
    return [f"`{name}`", field.description or "", describe_values(field), default]


def _describe_http_rule(rule: HttpRule) -> str:
    if rule.upload:
        return _UPLOADS[rule.upload]
    if not rule.forms:
        return "refused as an option"
    limits = []
    if rule.counts:
        limits.append(f"within `{_SERVER_LIMITS[rule.counts]}`")
    if rule.range:
        limits.append(f"from {rule.range.low} to {rule.range.high}")
    if rule.max_length is not None:
        limits.append(f"up to {rule.max_length} characters")
    return ", ".join(limits)


def _markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a table, without the columns in which every cell is empty."""
    columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
    lines = []
    for cells in zip(*columns, strict=True):
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    lines.insert(1, "|" + "---|" * len(columns))
    return "\n".join(lines)


def _region(name: str, table: str) -> str:
    return f"<!-- table: {name} -->\n{table}\n<!-- end -->"


if __name__ == "__main__":
    sys.exit(main())

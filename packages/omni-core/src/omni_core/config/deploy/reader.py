"""Reads YAML into tables that keep the file and line of every key."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from omni_core.config.deploy.schema import is_known_key
from omni_core.config.sources import Source
from omni_core.config.table import MAX_DEPTH, Table
from omni_core.plugin.errors import InputError

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000
MAX_CHARACTERS = 4 * MAX_BYTES
_MAX_NUMBER_LENGTH = 100
_AS_WRITTEN = ("language", "voice", "env")  # Norwegian is `no`, and 1.10 is not 1.1.
_MERGE_KEY = object()
_TAG_PREFIX = "tag:yaml.org,2002:"
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_SNAKE_CASE = re.compile(r"[a-z0-9]+(_[a-z0-9]+)+")
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")  # YAML 1.1 takes 1e-5 for text.


def read_yaml(path: Path, name: Source) -> Table:
    """Returns a deploy file's mapping. `name` is what errors and sources call the file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(
            f"Cannot read the deploy file {name} ({reason}). Check its path."
        ) from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{name} is over {MAX_BYTES // 1024} KiB, too large for a deploy file.")
    try:
        document = _Reader(data, name).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        context = f", {error.context}{start}" if error.context else ""
        raise InputError(f"{name}:{line}: This is not YAML: {error.problem}{context}.") from None
    except yaml.reader.ReaderError as error:
        line = data[: error.position].count(b"\n") + 1
        raise InputError(
            f"{name}:{line}: This is not text ({error.reason}). Save the file as UTF-8."
        ) from None
    if not isinstance(document, Table):
        raise InputError(f"{name}:1: A deploy file must be a mapping, with keys such as `stages`.")
    return document


class _Entry(NamedTuple):
    key: str
    value: object
    is_quoted: bool


def _is_stray_key(bare_key: yaml.ScalarNode, previous: _Entry | None) -> bool:
    """Returns whether a key that has no colon is a mistake. If it is not, its value is null.

    Between braces a comma ends a value, so `{negative_prompt: blurry, ugly}` has the key "ugly".
    `previous` is the last entry before the key that has a colon.
    """
    name = bare_key.value
    if ":" in name and bare_key.style is None:  # {temperature:0.5}
        return True
    if previous is None:
        return False
    if not isinstance(previous.value, str):
        return isinstance(previous.value, int | float) and not _NAME.fullmatch(name)  # {top_p: 0,5}
    if previous.key.endswith("prompt") and not previous.is_quoted:
        return True  # A prompt may go on with any word, as in {system_prompt: Be brief, kind}.
    return not (is_known_key(name) or _SNAKE_CASE.fullmatch(name))


def _with_merge_key_applied(table: Table) -> Table:
    """Puts the mappings that `<<` names below a table. The first of them wins over the others."""
    bases = table.get(_MERGE_KEY, [])
    if not isinstance(bases, list):
        bases = [bases]
    inherited = Table(table.source)
    for base in reversed(bases):
        if not isinstance(base, Table):
            raise table.sources[_MERGE_KEY].refusal("`<<` takes a mapping or a list of them.")
        inherited = inherited.merged(base, deep=())
    return inherited.merged(table.without([_MERGE_KEY]), deep=())


class _Reader(yaml.SafeLoader):
    """Builds tables from the nodes that PyYAML parses.

    Its limits hold both for the file as written, and with its aliases expanded.
    """

    def __init__(self, data: bytes, name: Source) -> None:
        super().__init__(data)
        self._name = name
        self._depth = 0
        self._value_count = 0
        self._character_count = 0
        self._enclosing_nodes: list[yaml.Node] = []
        self._missing_values: set[int] = set()
        """The offset in the file after each key between braces that has no colon."""

    def document(self) -> object:
        """Returns the file's one document, or None if it is empty."""
        root = self.get_single_node()
        self._value_count = 0  # Values are counted again, now with aliases expanded.
        return None if root is None else self._build(root)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._count_value(self._depth, self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def fetch_flow_collection_start(self, token: Any) -> None:
        self._count_value(self.flow_level, self.get_mark())
        super().fetch_flow_collection_start(token)

    def parse_flow_mapping_empty_value(self) -> Any:
        event: Any = super().parse_flow_mapping_empty_value()
        self._missing_values.add(event.start_mark.index)
        return event

    def _count_value(self, depth: int, mark: Any) -> None:
        self._value_count += 1
        if depth > MAX_DEPTH:
            raise self._refusal(mark, f"This nests more than {MAX_DEPTH} deep. Flatten it.")
        if self._value_count > MAX_VALUES or self._character_count > MAX_CHARACTERS:
            raise self._refusal(
                mark,
                f"With its aliases expanded, the file has over {MAX_VALUES:,} values or "
                f"{MAX_CHARACTERS:,} characters. Shorten it.",
            )

    def _build(self, node: yaml.Node, as_written: bool = False) -> Any:
        if node in self._enclosing_nodes:
            raise self._refusal(node.start_mark, "An alias refers to the value that holds it.")
        self._count_value(len(self._enclosing_nodes), node.start_mark)
        self._enclosing_nodes.append(node)
        value: Any
        if isinstance(node, yaml.ScalarNode):
            value = self._scalar(node, as_written)
        elif isinstance(node, yaml.MappingNode) and node.tag == f"{_TAG_PREFIX}map":
            value = self._table(node, as_written)
        elif isinstance(node, yaml.SequenceNode) and node.tag == f"{_TAG_PREFIX}seq":
            value = [self._build(item) for item in node.value]
        else:
            raise self._refusal(node.start_mark, f"The tag {node.tag} is not allowed. Remove it.")
        self._enclosing_nodes.pop()
        return value

    def _scalar(self, node: yaml.ScalarNode, as_written: bool) -> object:
        text, tag = node.value, node.tag.removeprefix(_TAG_PREFIX)
        self._character_count += len(text)
        if tag in ("bool", "int", "float", "str") and (
            as_written or len(text) > _MAX_NUMBER_LENGTH
        ):
            return text
        if node.style is None and _EXPONENT.fullmatch(text):
            return float(text)
        # YAML 1.1 would read 0:1 in base 60, and 010 in base 8.
        if tag in ("str", "timestamp", "value") or (tag in ("int", "float") and ":" in text):
            return text
        if tag not in ("null", "bool", "int", "float"):
            raise self._refusal(node.start_mark, f"The tag {node.tag} is not allowed. Remove it.")
        try:
            if tag == "int" and text.isdecimal():
                return int(text)
            return self.yaml_constructors[node.tag](self, node)
        except (ValueError, LookupError):
            raise self._refusal(node.start_mark, f"{text!r:.80} is not a valid {tag}.") from None

    def _table(self, node: yaml.MappingNode, as_written: bool) -> Table:
        table = Table(self._source_at(node.start_mark))
        previous: _Entry | None = None
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._refusal(key_node.start_mark, "A key must be a word or a number.")
            key = _MERGE_KEY if key_node.tag == f"{_TAG_PREFIX}merge" else self._build(key_node)
            if key in table:
                raise self._refusal(
                    key_node.start_mark,
                    f"Duplicate key {key_node.value!r}, first given at {table.sources[key]}.",
                )
            value = self._build(value_node, as_written or key in _AS_WRITTEN)
            if value_node.start_mark.index not in self._missing_values:
                is_quoted = getattr(value_node, "style", None) is not None
                previous = _Entry(key_node.value, value, is_quoted)
            elif _is_stray_key(key_node, previous):
                raise self._refusal(
                    key_node.start_mark,
                    f"{key_node.value!r:.80} is read as a key with no value. Between braces, put "
                    "text that has a comma in quotes, write decimals with a point, and leave a "
                    "space after each colon.",
                )
            table.put(key, value, self._source_at(key_node.start_mark))
        return _with_merge_key_applied(table)

    def _source_at(self, mark: Any) -> Source:
        return self._name.reworded(f"{self._name}:{mark.line + 1}")

    def _refusal(self, mark: Any, problem: str) -> InputError:
        return self._source_at(mark).refusal(problem)

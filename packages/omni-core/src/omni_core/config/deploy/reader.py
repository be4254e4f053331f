"""Reads YAML into tables that keep the file and line of every key."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from omni_core.config.deploy.schema import is_known_key
from omni_core.config.table import MAX_DEPTH, Table
from omni_core.plugin.errors import InputError

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000
MAX_CHARACTERS = 4 * MAX_BYTES
_MAX_NUMBER = 100
_AS_WRITTEN = ("language", "voice", "env")  # Norwegian is `no`, and 1.10 is not 1.1.
_MERGE = object()
_TAG = "tag:yaml.org,2002:"
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_SNAKE_CASE = re.compile(r"[a-z0-9]+(_[a-z0-9]+)+")
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")  # YAML 1.1 takes 1e-5 for text.


def read(path: Path, name: str) -> Table:
    """`name` is what errors and sources call the file."""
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


def _is_slip(bare_key: yaml.ScalarNode, earlier: _Entry | None) -> bool:
    """Whether a key that has no colon is a mistake. If it is not, its value is null.

    Between braces a comma ends a value, so `{negative_prompt: blurry, ugly}` has the key "ugly".
    `earlier` is the last entry before the key that has a colon.
    """
    name = bare_key.value
    if ":" in name and bare_key.style is None:  # {temperature:0.5}
        return True
    if earlier is None:
        return False
    if not isinstance(earlier.value, str):
        return isinstance(earlier.value, int | float) and not _NAME.fullmatch(name)  # {top_p: 0,5}
    if earlier.key.endswith("prompt") and not earlier.is_quoted:
        return True  # A prompt may go on with any word, as in {system_prompt: Be brief, kind}.
    return not (is_known_key(name) or _SNAKE_CASE.fullmatch(name))


class _Reader(yaml.SafeLoader):
    """PyYAML decodes and parses. Limits hold both as written and with aliases expanded."""

    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(data)
        self._name = name
        self._depth = self._values = self._characters = 0
        self._open: list[yaml.Node] = []
        self._missing_values: set[int] = set()
        """The offset in the file after each key between braces that has no colon."""

    def document(self) -> object:
        root = self.get_single_node()
        self._values = 0
        return root and self._build(root)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._count(self._depth, self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def fetch_flow_collection_start(self, token: Any) -> None:
        self._count(self.flow_level, self.get_mark())
        super().fetch_flow_collection_start(token)

    def parse_flow_mapping_empty_value(self) -> Any:
        event: Any = super().parse_flow_mapping_empty_value()
        self._missing_values.add(event.start_mark.index)
        return event

    def _count(self, depth: int, mark: Any) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise self._refusal(mark, f"This nests more than {MAX_DEPTH} deep. Flatten it.")
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise self._refusal(
                mark,
                f"With its aliases expanded, the file has over {MAX_VALUES:,} values or "
                f"{MAX_CHARACTERS:,} characters. Shorten it.",
            )

    def _build(self, node: yaml.Node, as_written: bool = False) -> Any:
        if node in self._open:
            raise self._refusal(node.start_mark, "An alias refers to the value that holds it.")
        self._count(len(self._open), node.start_mark)
        self._open.append(node)
        value: Any
        if isinstance(node, yaml.ScalarNode):
            value = self._scalar(node, as_written)
        elif isinstance(node, yaml.MappingNode) and node.tag == f"{_TAG}map":
            value = self._table(node, as_written)
        elif isinstance(node, yaml.SequenceNode) and node.tag == f"{_TAG}seq":
            value = [self._build(item) for item in node.value]
        else:
            raise self._refusal(node.start_mark, f"The tag {node.tag} is not allowed. Remove it.")
        self._open.pop()
        return value

    def _scalar(self, node: yaml.ScalarNode, as_written: bool) -> object:
        text, tag = node.value, node.tag.removeprefix(_TAG)
        self._characters += len(text)
        if tag in ("bool", "int", "float", "str") and (as_written or len(text) > _MAX_NUMBER):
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
        own = Table(self._place(node.start_mark))
        earlier: _Entry | None = None
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._refusal(key_node.start_mark, "A key must be a word or a number.")
            key = _MERGE if key_node.tag == f"{_TAG}merge" else self._build(key_node)
            if key in own:
                raise self._refusal(
                    key_node.start_mark,
                    f"Duplicate key {key_node.value!r}, first given at {own.places[key]}.",
                )
            value = self._build(value_node, as_written or key in _AS_WRITTEN)
            if value_node.start_mark.index not in self._missing_values:
                is_quoted = getattr(value_node, "style", None) is not None
                earlier = _Entry(key_node.value, value, is_quoted)
            elif _is_slip(key_node, earlier):
                raise self._refusal(
                    key_node.start_mark,
                    f"{key_node.value!r:.80} is read as a key with no value. Between braces, put "
                    "text that has a comma in quotes, write decimals with a point, and leave a "
                    "space after each colon.",
                )
            own.put(key, value, self._place(key_node.start_mark))
        bases, table = own.pop(_MERGE, []), Table(own.place)
        for base in reversed(bases) if isinstance(bases, list) else [bases]:
            if not isinstance(base, Table):
                raise InputError(f"{own.places[_MERGE]}: `<<` takes a mapping or a list of them.")
            table = table.merged(base, deep=())
        return table.merged(own, deep=())

    def _place(self, mark: Any) -> str:
        return f"{self._name}:{mark.line + 1}"

    def _refusal(self, mark: Any, problem: str) -> InputError:
        return InputError(f"{self._place(mark)}: {problem}")

"""Rewrites a client's JSON Schema into one that llguidance enforces without gaps, or refuses it.

Whatever fits the rewritten schema fits the client's. Only keywords that are listed here reach
llguidance, so a schema cannot set its options, or make it look up an address.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from omni_core.api import InputError
from omni_core.stages.text.schema_choices import ChoiceProver
from omni_core.stages.text.schema_strings import WITHOUT_LOOKAHEAD, format_replacement
from omni_core.stages.text.schema_values import check_literal, number_bounds

MAX_CHARACTERS = 200_000
MAX_SUBSCHEMAS = 5_000
MAX_DEPTH = 32
MAX_CHOICES = 500
"""Of all `oneOf`s together, since each choice is compared with each of its neighbours."""
MAX_ITEMS = 10_000
"""llguidance writes a rule for each item up to `minItems` or `maxItems`."""
MAX_OPTIONAL_KEYS = 400
"""In one object. llguidance's parser gives up at about 500."""
_UNREACHABLE_COUNT = 2**31 - 1
"""Generated schemas give this as a maximum in place of none, and no answer is as long."""

_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_PLAIN = ("type", "enum", "const", "required", "pattern", "format", "multipleOf")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_ONE_SCHEMA = ("items", "additionalProperties")
_SCHEMAS_BY_NAME = ("properties", "patternProperties")
_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")
_ENFORCED = {*_COUNTS, *_PLAIN, *_BOUNDS, *_ONE_SCHEMA, *_SCHEMAS_BY_NAME, *_APPLICATORS}
_ENFORCED |= {"prefixItems"}
_UNENFORCEABLE = {
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_NEUTRAL = {"uniqueItems": (False,), "propertyNames": (True, {}, {"type": "string"})}
_IRREGULAR = re.compile(r"(?<!\\)(?:\\\\)*(\(\?<?[=!]|\\[1-9bBk])")
"""It finds what llguidance's patterns lack: look-around, word boundaries and back-references."""
_PLAINLY_SPELLED_KEYS = {"patternProperties": {"^": True}, "additionalProperties": False}
"""Any object fits this. But llguidance spells a key that matches a pattern without escapes, where
it would let `"\\u0061"` pass as another key than `"a"`, and so replace that one's value."""


@dataclass(frozen=True)
class _Place:
    """A _Place says where a subschema is, and how it combines with those around it."""

    pointer: str = "#"
    depth: int = 0
    is_merged: bool = False
    """Whether its value must also fit other subschemas, which may name other keys."""
    has_own_base: bool = False
    """Whether an `$id` below the root has changed what `#` refers to."""

    def child(self, *keys: object) -> "_Place":
        pointer = "/".join([self.pointer, *map(str, keys)])
        return replace(self, pointer=pointer, depth=self.depth + 1)

    def error(self, problem: str) -> InputError:
        return InputError(f"At {self.pointer!r:.200}, the schema {problem}")


def enforceable_schema(schema: Mapping[str, Any], *, strict: bool) -> dict[str, Any]:
    """Returns what llguidance is to be given for a schema.

    Unless it is `strict`, keywords that cannot be enforced are left out, and not refused.
    """
    try:
        text = json.dumps(schema, allow_nan=False, ensure_ascii=False)
        text.encode()
    except RecursionError:
        raise InputError(f"The schema nests more than {MAX_DEPTH} deep. Flatten it.") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"The schema is not valid JSON ({error!s:.200}). Correct it.") from None
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"The schema has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
            "Shorten it."
        )
    return _SchemaRewriter(json.loads(text), strict).rewrite()


class _SchemaRewriter:
    """Copies one schema's enforced keywords, with what its references reach in new `$defs`."""

    def __init__(self, root: Any, strict: bool) -> None:
        self._root = root
        self._strict = strict
        self._subschemas = 0
        self._names: dict[_Place, str] = {}
        """The name in `$defs` of each place that is referred to."""
        self._unwritten: list[_Place] = []
        self._choices = 0
        self._prover = ChoiceProver(lambda ref: self._look_up(_target_of(ref, _Place())))

    def rewrite(self) -> dict[str, Any]:
        root = self._subschema(self._root, _Place())
        definitions = {}
        while self._unwritten:
            place = self._unwritten.pop()
            definitions[self._names[place]] = self._subschema(self._look_up(place), place)
        _refuse_empty_cycles(definitions)
        return {"allOf": [root], "$defs": definitions}

    def _subschema(self, schema: Any, place: _Place) -> Any:
        self._count(place)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise place.error(f"has {schema!r:.50} where it needs an object. Correct it.")
        if schema.get("not") == {}:  # zod writes "undefined" so.
            return False
        if place.pointer != "#" and not str(schema.get("$id", "#")).startswith("#"):
            place = replace(place, has_own_base=True)
        keywords = self._enforced_keywords(self._with_names_as_keys(schema, place), place)
        is_merged = place.is_merged or _merges_subschemas(keywords)
        place = replace(place, is_merged=is_merged)
        rewritten: dict[str, Any] = {}
        for keyword, value in keywords.items():
            if keyword == "$ref":
                _add_part(rewritten, self._reference(value, place))
            elif keyword == "allOf":
                _add_part(rewritten, {"allOf": self._subschemas_in(keyword, value, place)})
            elif keyword == "oneOf":
                _add_part(rewritten, {"anyOf": self._subschemas_in(keyword, value, place)})
                self._check_choices(keywords, place)
            elif keyword not in _BOUNDS:
                rewritten[keyword] = self._value(keyword, value, place)
        try:
            rewritten |= number_bounds(keywords)
        except ValueError as error:
            raise place.error(str(error)) from None
        self._check_multiple(rewritten, place)
        _narrow_format(rewritten)
        self._narrow_keys(rewritten, place)
        return rewritten

    def _count(self, place: _Place) -> None:
        self._subschemas += 1
        if self._subschemas > MAX_SUBSCHEMAS:
            raise InputError(f"The schema has over {MAX_SUBSCHEMAS:,} subschemas. Use fewer.")
        if place.depth > MAX_DEPTH:
            raise place.error(f"nests more than {MAX_DEPTH} deep. Flatten it.")

    def _with_names_as_keys(self, schema: dict[str, Any], place: _Place) -> dict[str, Any]:
        """Writes a mapping whose keys are an enum as an object with those `properties`."""
        names = schema.get("propertyNames")
        if isinstance(names, dict) and names.keys() == {"$ref"}:
            names = self._look_up(_target_of(names["$ref"], place))
        if not isinstance(names, dict) or schema.keys() & _SCHEMAS_BY_NAME:
            return schema
        is_enum = (
            _is_list_of_text(names.get("enum"))
            and names.get("type", "string") == "string"
            and names.keys() & (_ENFORCED | _UNENFORCEABLE) <= {"enum", "type"}
        )
        if not is_enum:
            return schema
        properties = dict.fromkeys(names["enum"], schema.get("additionalProperties", True))
        closed = {"propertyNames": True, "properties": properties, "additionalProperties": False}
        return schema | closed

    def _enforced_keywords(self, schema: dict[str, Any], place: _Place) -> dict[str, Any]:
        """Returns the keywords that constrain a value, in the spelling of draft 2020-12."""
        keywords = {}
        for keyword, value in schema.items():
            is_neutral = value in _NEUTRAL.get(keyword, ())
            if keyword in _UNENFORCEABLE and self._strict and not is_neutral:
                raise place.error(f"has `{keyword}`, which cannot be enforced. Leave it out.")
            if keyword in _COUNTS and (type(value) is not int or value < 0):
                raise place.error(f"needs a whole number for `{keyword}`. Correct it.")
            is_unreachable = keyword in _COUNTS and "max" in keyword and value >= _UNREACHABLE_COUNT
            if keyword in _ENFORCED and not is_unreachable:
                keywords[keyword] = value
        if regular := WITHOUT_LOOKAHEAD.get(str(keywords.get("pattern"))):
            keywords["pattern"] = regular
        if irregular := _IRREGULAR.search(str(keywords.get("pattern", ""))):
            if self._strict:
                raise place.error(
                    f"has a `pattern` with {irregular[1]!r}, which cannot be enforced. Write it "
                    "without look-around, word boundaries or back-references."
                )
            del keywords["pattern"]
        if isinstance(keywords.get("items"), list):
            keywords["prefixItems"] = keywords["items"]
            keywords["items"] = schema.get("additionalItems", True)
        return keywords

    def _value(self, keyword: str, value: Any, place: _Place) -> Any:
        if keyword in _ONE_SCHEMA:
            return self._subschema(value, place.child(keyword))
        if keyword in ("prefixItems", "anyOf"):
            return self._subschemas_in(keyword, value, place)
        if keyword in _SCHEMAS_BY_NAME:
            if not isinstance(value, dict):
                raise place.error(f"needs an object for `{keyword}`. Correct it.")
            _check_literal(keyword, list(value), place)
            return {key: self._subschema(value[key], place.child(keyword, key)) for key in value}
        if keyword in ("minItems", "maxItems") and value > MAX_ITEMS:
            raise place.error(f"has a `{keyword}` above {MAX_ITEMS:,}. Lower it, or leave it out.")
        if keyword == "required" and not _is_list_of_text(value):
            raise place.error("needs a list of names for `required`. Correct it.")
        if keyword in ("enum", "const", "required", "pattern"):
            _check_literal(keyword, value, place)
        return value

    def _subschemas_in(self, keyword: str, value: Any, place: _Place) -> list[Any]:
        if not isinstance(value, list):
            raise place.error(f"needs a list for `{keyword}`. Correct it.")
        return [self._subschema(item, place.child(keyword, at)) for at, item in enumerate(value)]

    def _check_choices(self, keywords: dict[str, Any], place: _Place) -> None:
        if not self._strict:
            return
        self._choices += len(keywords["oneOf"])
        if self._choices > MAX_CHOICES:
            raise place.error(f"has had over {MAX_CHOICES} choices of `oneOf`. Use `anyOf`.")
        if not self._prover.are_exclusive(keywords["oneOf"], keywords.get("type")):
            raise place.error(
                "has a `oneOf` whose choices may overlap, which cannot be enforced. Use `anyOf`, "
                "or give each choice a required key with a `const` of its own."
            )

    def _reference(self, reference: Any, place: _Place) -> Any:
        target = _target_of(reference, place)
        if target not in self._names:
            self._names[target] = f"d{len(self._names)}"
            self._unwritten.append(target)
        return {"$ref": f"#/$defs/{self._names[target]}"}

    def _look_up(self, place: _Place) -> Any:
        found = self._root
        for part in place.pointer.split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            try:
                found = found[int(key) if isinstance(found, list) and key.isdigit() else key]
            except (LookupError, TypeError, ValueError):
                raise place.error("has nothing, though a `$ref` points there. Add it.") from None
        return found

    def _check_multiple(self, schema: dict[str, Any], place: _Place) -> None:
        """llguidance writes no negative multiple, and finds that out only when it needs one."""
        if "multipleOf" not in schema or schema.get("maximum", 0) >= 0:
            return
        if self._strict:
            raise place.error("has a `multipleOf` for negative numbers. Use an `enum` of them.")
        del schema["multipleOf"]

    def _narrow_keys(self, schema: dict[str, Any], place: _Place) -> None:
        """Settles which keys an object may have besides those that it names."""
        required = set(schema.get("required", ()))
        if len(schema.get("properties", {}).keys() - required) > MAX_OPTIONAL_KEYS:
            raise place.error(f"has over {MAX_OPTIONAL_KEYS} optional keys. Use fewer.")
        if self._strict and schema.get("minProperties", 0) > len(required) + 1:
            raise place.error(
                "has a `minProperties` that needs several keys besides the required ones, and a "
                "key might be written twice. Require the keys by name."
            )
        if schema.get("additionalProperties") is False:
            return
        # Left free to add keys, a small model goes on inventing them.
        lists_all_keys = (
            schema.get("properties")
            and required <= schema["properties"].keys()
            and not (place.is_merged or schema.keys() & {"additionalProperties", "minProperties"})
        )
        if lists_all_keys or schema.get("patternProperties"):
            schema["additionalProperties"] = False
        elif required or schema.get("properties"):
            _add_part(schema, _PLAINLY_SPELLED_KEYS)


def _target_of(reference: Any, place: _Place) -> _Place:
    """Returns the place that a `$ref` points to."""
    is_pointer = isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))
    if not is_pointer or place.has_own_base:
        raise place.error(
            f"has the `$ref` {reference!r:.100}, which is not a pointer from its root. Put that "
            'subschema in the root\'s `$defs`, and refer to it as "#/$defs/NAME".'
        )
    return replace(place, pointer=unquote(reference), depth=0)


def _add_part(schema: dict[str, Any], part: Any) -> None:
    schema.setdefault("allOf", []).append(part)


def _merges_subschemas(keywords: Mapping[str, Any]) -> bool:
    """Returns whether one value must fit several of this schema's parts at once."""
    parts = keywords.keys() & {*_APPLICATORS, "enum", "const", "patternProperties"}
    describes_contents = keywords.keys() & {"required", "minProperties", "properties", "items"}
    describes_contents |= keywords.keys() & {"prefixItems", "additionalProperties"}
    has_several = isinstance(keywords.get("allOf"), list) and len(keywords["allOf"]) > 1
    return has_several or len(parts) + bool(describes_contents) > 1


def _check_literal(keyword: str, value: Any, place: _Place) -> None:
    try:
        check_literal(value, MAX_DEPTH)
    except ValueError as error:
        raise place.error(f"has a value in `{keyword}` {error}") from None


def _narrow_format(schema: dict[str, Any]) -> None:
    if replacement := format_replacement(schema):
        del schema["format"]
        _add_part(schema, replacement)


def _is_list_of_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _refuse_empty_cycles(definitions: Mapping[str, Any]) -> None:
    """Refuses references that lead back to themselves without entering an object or an array."""
    graph = {name: _references_in_place(schema) for name, schema in definitions.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        raise InputError(
            "The schema has a `$ref` that leads only back to itself. Put it inside `properties` "
            "or `items`."
        ) from None


def _references_in_place(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    if "$ref" in schema:
        return {schema["$ref"].rpartition("/")[2]}
    parts = [part for keyword in ("allOf", "anyOf") for part in schema.get(keyword, ())]
    return set().union(*map(_references_in_place, parts))

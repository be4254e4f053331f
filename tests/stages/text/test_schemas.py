"""Which JSON Schemas are refused, and that answers to the others fit, by jsonschema's judgement."""

import datetime
import json
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from omni_core.api import InputError
from omni_core.stages.text import grammar as grammar_module
from omni_core.stages.text.grammar import json_expression
from omni_core.stages.text.schema_strings import WITHOUT_LOOKAHEAD
from support.grammars import grammar_of, random_answer, small_compiler, small_tokenizer

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
SCHEMAS = 200
ZOD_EMAIL, PYDANTIC_DECIMAL = WITHOUT_LOOKAHEAD


@pytest.fixture
def untried(monkeypatch):
    """Spares each small grammar its trial process."""
    monkeypatch.setattr(grammar_module, "_excess_in_trial", lambda grammar: None)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def linked(count, link):
    """A chain of definitions, each of which is `link` of a reference to the next."""
    definitions = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(count)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(count): {"type": "object"}}}


def nested(depth, wrap=lambda inner: {"items": inner}):
    schema = {}
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def accepts(schema, text, strict=True):
    return small_compiler().accepts(grammar_of(schema, strict), text)


def exact_number(text):
    return float(text) if "e" in text.lower() else Decimal(text)  # No bounded number has an "e".


def random_schema(choose, depth=0):
    def some(**keywords):
        return {key: choose.choice(values) for key, values in keywords.items() if flip(0.4)}

    def flip(chance):
        return choose.random() < chance

    def inner():
        return random_schema(choose, depth + 1)

    kinds = ["string", "integer", "number", "literal"]
    kinds += ["object", "object", "array", "anyOf", "allOf", "oneOf", "$ref"] * (depth < 3)
    match kind := choose.choice(kinds):
        case "string" if flip(0.3):
            return TEXT | {"format": choose.choice(["date", "uuid", "ipv4", "email"])}
        case "string":
            patterns = ["^a+$", "b", r"^\d{2}$", '^["\\\\]', "é$"]
            return TEXT | some(minLength=[0, 2], maxLength=[2, 5], pattern=patterns)
        case "integer" | "number":
            lows, highs = [-(2**63), -20, -0.5, 0, 0.25, 1], [0, 0.35, 0.5, 1, 1.5, 30, 1e308]
            bounds = some(minimum=lows, exclusiveMinimum=lows, multipleOf=[2, 0.5, 0.25])
            return {"type": kind} | bounds | some(maximum=highs, exclusiveMaximum=highs)
        case "literal":
            values = [None, True, 0, -1.5, "a", '"\n\\', "é", [1, "a"], {"a": None}]
            return choose.choice([{}, {"const": choose.choice(values)}, {"enum": values[2:]}])
        case "object":
            keys = choose.sample(["a", "b", "a/b", '"'], choose.randrange(3))
            extras = some(additionalProperties=[True, False, inner()], required=[keys, ["a"]])
            rare = some(patternProperties=[{"^a": inner()}], minProperties=[1], maxProperties=[2])
            properties = {key: inner() for key in keys}
            return (
                {"type": "object", "properties": properties} | extras | (rare if flip(0.3) else {})
            )
        case "array":
            items = some(items=[inner()], prefixItems=[[inner()]], minItems=[1, 2], maxItems=[0, 3])
            return {"type": "array"} | items
        case "$ref":
            return choose.choice([{"$ref": "#/$defs/shared"}, {"items": {"$ref": "#"}}])
    return {kind: [inner(), inner()]} | (inner() if flip(0.2) else {})


@pytest.mark.usefixtures("untried")
def test_random_answers_to_random_schemas_fit_them():
    checked = 0
    for seed in range(SCHEMAS):
        choose = random.Random(seed)
        schema = random_schema(choose) | {"$defs": {"shared": random_schema(choose, depth=3)}}
        try:
            small_compiler().check(grammar := grammar_of(schema))
        except InputError:
            continue
        # With decimals, neither a bound nor a multiple is blurred by rounding.
        exact = json.loads(json.dumps(schema), parse_float=Decimal)
        validator = jsonschema.Draft202012Validator(
            exact, format_checker=jsonschema.FormatChecker()
        )
        for sample in range(4):
            if tokens := random_answer(grammar, 4 * seed + sample, max_tokens=60):
                text = small_tokenizer().decode(tokens)
                answer = json.loads(text, parse_float=exact_number)
                assert validator.is_valid(answer), (seed, schema, text)
                json.dumps(answer, default=str, ensure_ascii=False).encode()  # No lone surrogate.
                checked += 1
    assert checked > 2 * SCHEMAS


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date
    chance: float = pydantic.Field(gt=0, le=0.5)


class Box(pydantic.BaseModel):
    kind: Literal["box"]
    opened: datetime.datetime | None = None
    holds: list[Annotated["Cat | Box", pydantic.Field(discriminator="kind")]] = pydantic.Field(
        max_length=2
    )


@pytest.mark.usefixtures("untried")
def test_pydantic_reads_answers_to_its_own_schema():
    grammar = grammar_of(Box.model_json_schema())
    answers = filter(None, (random_answer(grammar, seed) for seed in range(30)))
    boxes = [Box.model_validate_json(small_tokenizer().decode(tokens)) for tokens in answers]
    assert {type(held) for box in boxes for held in box.holds} == {Cat, Box}


class Side(StrEnum):
    LEFT = "left"
    RIGHT = "right"


@pytest.mark.usefixtures("untried")
@pytest.mark.parametrize(
    "annotation",
    [dict[Side, bool], pydantic.UUID4, pydantic.IPvAnyAddress, pydantic.SecretStr, Path, bytes],
)
def test_pydantic_reads_answers_of_its_special_types(annotation):
    adapter = pydantic.TypeAdapter(annotation)
    grammar = grammar_of(adapter.json_schema())
    answers = filter(None, (random_answer(grammar, seed) for seed in range(8)))
    values = [adapter.validate_json(small_tokenizer().decode(tokens)) for tokens in answers]
    assert any(values)


@pytest.mark.parametrize(("pattern", "ending"), [(ZOD_EMAIL, "@b.cd"), (PYDANTIC_DECIMAL, "")])
def test_a_pattern_without_lookahead_matches_the_same_strings(pattern, ending):
    regular = WITHOUT_LOOKAHEAD[pattern]
    for length in range(6):
        for letters in product("01.-'", repeat=length):
            text = "".join(letters) + ending
            assert bool(re.search(regular, text)) == bool(re.search(pattern, text)), text


@pytest.mark.usefixtures("untried")
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record(a=WHOLE, b=TEXT), '{"a": 1, "b": ""}', '{"a": 1,  "b": ""}'),
        (record(a=WHOLE), '{"a":1}', '{"a":1,"b":2}'),
        (record(a=WHOLE) | {"x-guidance": {"whitespace_flexible": True}}, '{"a": 1}', '{ "a": 1}'),
        (
            record(a=WHOLE) | {"additionalProperties": True},
            '{"a":1,"b":""}',
            r'{"a":1,"\u0061":""}',
        ),
        (record(a=WHOLE) | {"additionalProperties": TEXT}, '{"a":1,"b":""}', '{"a":1,"b":2}'),
        ({"allOf": [record(a=WHOLE), record(b=TEXT)]}, '{"a":1,"b":""}', '{"a":1}'),
        ({"patternProperties": {"^a": WHOLE}}, '{"ab":1}', r'{"\u0061":""}'),
        (TEXT, '"<call> é\\n"', r'"\ud800"'),
        (TEXT | {"format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        (TEXT | {"format": "time"}, '"23:59:59.5Z"', '"23:59:60Z"'),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
        ({"type": "number", "exclusiveMaximum": 0, "minimum": -0.5}, "-0.5", "-0"),
        (WHOLE | {"minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        (WHOLE | {"maximum": 2**63 - 1}, str(2**62), str(2**63)),
        ({"items": [WHOLE], "additionalItems": False}, "[1]", "[1,1]"),
        ({"items": WHOLE, "maxItems": 2**31 - 1, "uniqueItems": False}, "[1,1]", '[""]'),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        (record(a=WHOLE, b={"$ref": "#/properties/a"}), '{"a":1,"b":2}', '{"a":1,"b":""}'),
        ({"$ref": "#/$defs/a~1%20", "$defs": {"a/ ": WHOLE}}, "1", "1.5"),
        (record(**{'"}\nstart: /.*/': WHOLE}), '{"\\"}\\nstart: /.*/":1}', "anything"),
        ({"oneOf": [{"const": "a"}, {"enum": ["b", 1]}]}, '"b"', '"c"'),
        ({"oneOf": [{"$ref": "#/$defs/a"}, WHOLE], "$defs": {"a": TEXT}}, '"a"', "null"),
        ({}, '[{"a": null}]', "[1"),
        ({"anyOf": [{"not": {}}, TEXT]}, '"a"', "1"),
        ({"propertyNames": {"enum": ["a"]}, "additionalProperties": TEXT}, '{"a":""}', '{"b":""}'),
        (TEXT | {"format": "starts_with", "pattern": "^ab.*"}, '"abc"', '"b"'),
        (TEXT | {"format": "ipv4", "pattern": "^1"}, '"1.2.3.4"', '"1"'),
        (TEXT | {"format": "url"}, '"http://127.0.0.1/a"', '"a b"'),
        (TEXT | {"format": "base64"}, '"YWJjZA=="', '"YWJjZA"'),
        (TEXT | {"format": "email", "pattern": ZOD_EMAIL}, '"a.b@c.de"', '"a..b@c.de"'),
    ],
)
def test_what_a_schema_allows(schema, good, bad):
    assert (accepts(schema, good), accepts(schema, bad)) == (True, False)


UNENFORCEABLE = [
    ({"type": "array", "uniqueItems": True}, "`uniqueItems`", "[1,1]"),
    (record(a={"not": WHOLE}), "'#/properties/a'.*`not`", '{"a":1}'),
    ({"dependencies": {"a": ["b"]}, "x-guidance": {"lenient": True}}, "`dependencies`", '{"a":1}'),
    (TEXT | {"format": "file-path"}, "format: file-path", '""'),
    (TEXT | {"format": "regex", "pattern": "^"}, "format: regex", '"("'),
    ({"propertyNames": {"enum": ["a", "bb"], "maxLength": 1}}, "`propertyNames`", '{"bb":1}'),
    (TEXT | {"pattern": "^(?!a)"}, "`pattern`", '"a"'),
    ({"oneOf": [WHOLE, {"type": "number"}]}, "`oneOf`", "1"),
    (
        {"oneOf": [{"properties": {"a": {"const": n}}, "required": ["a"]} for n in "bc"]},
        "`oneOf`",
        "1",
    ),
    ({"oneOf": [{"const": n} for n in range(501)]}, "500 choices", "1"),
    (WHOLE | {"multipleOf": 2, "exclusiveMaximum": 0}, "`multipleOf`", "-1"),
    ({"type": "object", "minProperties": 2}, "`minProperties`", '{"a":1,"a":1}'),
]


@pytest.mark.usefixtures("untried")
@pytest.mark.parametrize(("schema", "message", "misfit"), UNENFORCEABLE)
def test_what_cannot_be_enforced_is_refused_only_if_strict(schema, message, misfit):
    with pytest.raises(InputError, match=message):
        accepts(schema, misfit)
    assert accepts(schema, misfit, strict=False)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"$ref": "http://127.0.0.1:9/a.json"}, "not a pointer"),
        ({"$ref": "#name"}, "not a pointer"),
        (record(a={"$id": "other", "$ref": "#"}), "not a pointer"),
        ({"$ref": "#/$defs/absent"}, "has nothing"),
        ({"$ref": "#/default", "default": {"$ref": "a.json"}}, "not a pointer"),
        (record(a={"anyOf": [{"$ref": "#/properties/a"}]}), "back to itself"),
        ({"const": "\ud800"}, "not valid JSON"),
        ({"maximum": float("nan")}, "not valid JSON"),
        ({"const": 2**53 + 1}, r"2\^53"),
        ({"minimum": 10**30}, r"2\^53"),
        ({"minimum": "1"}, "number for `minimum`"),
        ({"maxLength": -1}, "whole number for `maxLength`"),
        ({"properties": [1]}, "object for `properties`"),
        ({"anyOf": {}}, "list for `anyOf`"),
        ({"required": [[]]}, "names for `required`"),
        ({"items": 3}, "needs an object"),
        ({"description": "a" * 200_000}, "limit is 200,000"),
        ({"anyOf": [{}] * 5000}, "5,000 subschemas"),
        (nested(33), "32 deep"),
        (nested(5000), "32 deep"),
        ({"const": nested(40)}, "too deeply"),
        ({"maxItems": 10**9}, "`maxItems` above 10,000"),
        ({"enum": ["a" * 2001]}, "2,000 characters"),
        ({"properties": dict.fromkeys(map(str, range(401)), True)}, "400 optional keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_or_oversized_schema_is_refused_by_name(schema, message):
    with pytest.raises(InputError, match=message):
        json_expression(schema, strict=False)


@pytest.mark.usefixtures("untried")
def test_schemas_at_the_limits_are_served():
    optional = {"properties": dict.fromkeys(map(str, range(400)), WHOLE)}
    for schema in (nested(32, lambda inner: record(a=inner)), record(a=optional)):
        assert any(random_answer(grammar_of(schema), seed, max_tokens=400) for seed in range(5))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (linked(1000, lambda to: record(a=to)), "too long a chain"),
        (linked(40, lambda to: record(a=to | record(), b=to | record())), "512 MiB|2 s"),
        (WHOLE | {"multipleOf": 999999937, "minimum": 5}, "fuel exhausted"),
        (record(a=WHOLE | {"minimum": 3, "maximum": 2}), "'a' is unsatisfiable"),
    ],
    ids=["stack", "memory", "lexer", "empty"],
)
def test_a_small_schema_that_explodes_is_refused_and_the_process_lives(schema, message):
    with pytest.raises(InputError, match=message):
        small_compiler().check(grammar_of(schema))


def test_a_batch_that_shares_a_new_schema_does_not_try_it_for_each_request(monkeypatch):
    trials, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: trials.append(a) or run(*a, **k))
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(small_compiler().check, [grammar_of({"const": "of a batch"})] * 16))
    assert 1 <= len(trials) <= 4

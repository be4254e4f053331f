"""Translates the two ways in which vLLM-Omni spells a family's key inside one of the core's.

A family claims a spelling in the `json_schema_extra` of its key:

    {"attention_backend": "NAME"}   that attention backend stands for this key, set to true
    {"in_cache_config": True}       the key may also be an entry of `cache_config`
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from omni_core.config.keys import family_keys
from omni_core.config.layers import Layer
from omni_core.config.resolver import SPELLINGS_BY_SETTING
from omni_core.config.sources import Source
from omni_core.config.table import Table, located, with_source
from omni_core.config.values import read_mapping

_CACHE_CONFIG = "cache_config"


def with_family_spellings(layers: list[Layer], kind: str | None) -> list[Layer]:
    """Returns the layers of a stage, with each claimed spelling replaced by the family's key."""
    claims = {
        key: field.json_schema_extra
        for key, field in family_keys(kind).items()
        if isinstance(field.json_schema_extra, dict)
    }
    return [
        replace(layer, values=_lift_cache_entries(_claim_backend(layer.values, claims), claims))
        for layer in layers
    ]


def _claim_backend(values: Table, claims: Mapping[str, Mapping[str, Any]]) -> Table:
    for spelling, source in values.only(SPELLINGS_BY_SETTING["attention_backend"]).sources.items():
        name = str(values[spelling]).upper()
        for key, claim in claims.items():
            if claim.get("attention_backend") == name:
                values = values.without([spelling])
                _put_once(values, key, True, source)
    return values


def _lift_cache_entries(values: Table, claims: Mapping[str, Mapping[str, Any]]) -> Table:
    if values.get(_CACHE_CONFIG) is None:
        return values
    source = values.sources[_CACHE_CONFIG]
    with located(source):
        entries = read_mapping(_CACHE_CONFIG, values[_CACHE_CONFIG], None, '{"threshold": 0.1}')
    lifted = [key for key in entries if claims.get(key, {}).get("in_cache_config")]
    if not lifted:
        return values
    values = values.without([_CACHE_CONFIG])
    for key in lifted:
        if entries[key] is not None:
            _put_once(values, key, entries[key], source)
    others = {key: value for key, value in entries.items() if key not in lifted}
    if others:
        values.put(_CACHE_CONFIG, with_source(others, source), source)
    return values


def _put_once(values: Table, key: str, value: object, source: Source) -> None:
    if values.get(key, value) != value:
        raise source.refusal(f"`{key}` is given twice, with different values. Give it once.")
    values.put(key, value, source)

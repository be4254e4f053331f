"""Puts the formats and patterns that schema libraries write into forms that llguidance enforces."""

from typing import Any

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:{_YEAR}-(?:{_DAY})|(?:[0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_HOURS_AND_MINUTES = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS_AND_MINUTES}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_HOURS_AND_MINUTES})"
_HEX = "[0-9a-fA-F]"
_BASE64 = "[A-Za-z0-9+/]"

_FORMATS: dict[str, Any] = {
    # llguidance's own allow the year 0, second 60, and February 29 in any year.
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"pattern": f"^{_TIME}$"},
    "date-time": {"pattern": f"^{_DATE}T{_TIME}$"},
    # JSON Schema does not define the rest. pydantic and OpenAPI write them.
    "base64": {"pattern": f"^(?:{_BASE64}{{4}})*(?:{_BASE64}{{2}}==|{_BASE64}{{3}}=)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "url": {"format": "uri"},
    **{
        f"uuid{version}": {
            "format": "uuid",
            "pattern": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]",
        }
        for version in range(1, 9)
    },
    **dict.fromkeys(("binary", "password", "path"), True),
}
_OTHER_STANDARD_FORMATS = {
    *("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
}

_MAIL_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
WITHOUT_LOOKAHEAD = {
    # zod's `email`.
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]" + _MAIL_DOMAIN: (
        r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]" + _MAIL_DOMAIN
    ),
    # `Decimal`, in some releases of pydantic.
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)$",
}
"""For a well-known pattern that looks ahead, one that matches the same strings without."""


def format_replacement(schema: dict[str, Any]) -> Any:
    """Returns the subschema that takes the place of a schema's `format`, or None if that stays."""
    name = schema.get("format")
    if not isinstance(name, str) or name in _OTHER_STANDARD_FORMATS:
        return None
    # zod names a format of its own, such as "cuid", beside the pattern that defines it.
    return _FORMATS.get(name, True if "pattern" in schema else None)

"""Validates the keys that families add to a kind of stage, each with its family's own model."""

from pydantic import ValidationError
from pydantic_core import to_json

from omni_core.config.keys import KINDS, FamilyKeyModel, family_key_models
from omni_core.config.sources import CORE, implied
from omni_core.config.table import Table
from omni_core.config.validation import worded_error
from omni_core.plugin.errors import InputError


def resolve_family_keys(kind: str | None, written: Table) -> Table:
    """Returns the value of every key that a family adds to this kind, or else its default.

    Which family a model belongs to is not known yet. So a value is refused only if no family that
    has its key accepts it, and a required key is asked for only if the kind has one family.

    Args:
        written: The values that won among the stage's layers. Its own source is the stage's.
    """
    models = family_key_models(kind)
    is_only_family = kind is not None and kind not in KINDS and len(models) == 1
    # Where two families declare a key, the first one's default and canonical value win.
    defaults, accepted = Table(), Table()
    refusals = []
    for declared in models:
        defaults = _defaults(declared).merged(defaults, deep=())
        its_keys = written.only(declared.fields)
        if its_keys or is_only_family:
            try:
                accepted = _validated(declared, its_keys).merged(accepted, deep=())
            except InputError as error:
                refusals.append((its_keys, error))
    for its_keys, refusal in refusals:
        if is_only_family or not its_keys.keys() <= accepted.keys():
            raise refusal
    return defaults.merged(accepted, deep=())


def _validated(declared: FamilyKeyModel, written: Table) -> Table:
    """Returns the canonical values of the keys that were written, as JSON could hold them."""
    # As JSON, so that strict validation still takes text for an enum and a list for a tuple.
    document = to_json(written, fallback=repr)
    try:
        parsed = declared.model.model_validate_json(document, strict=True)
    except ValidationError as error:
        raise worded_error(written, error) from None
    canonical = parsed.model_dump(mode="json", by_alias=True)
    values = Table()
    for key, source in written.sources.items():
        values.put(key, canonical.get(key), source)
    return values


def _defaults(declared: FamilyKeyModel) -> Table:
    source = implied(f"the default of {declared.family.record.title}")
    values = Table()
    for key, default in declared.defaults().items():
        values.put(key, default, CORE if default is None else source)
    return values

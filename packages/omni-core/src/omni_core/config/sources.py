"""Says where a setting's value came from, for `omni plan` and for error messages."""

from enum import Enum, auto
from typing import Self

from omni_core.plugin.errors import InputError


class SourceKind(Enum):
    """A SourceKind is the sort of place that a value came from. Code tests this, never the text."""

    CORE = auto()
    """omni's own default."""
    PLATFORM = auto()
    """A backend's default."""
    IMPLIED = auto()
    """It follows from the model, from the command that runs, or from another setting."""
    RECIPE = auto()
    FILE = auto()
    VARIABLE = auto()
    ARGUMENT = auto()
    """A flag or a Python argument."""
    OVERRIDE = auto()
    """`--stage-overrides`, or `stage_overrides=`."""


_STATED = (SourceKind.RECIPE, SourceKind.FILE, SourceKind.ARGUMENT, SourceKind.OVERRIDE)


class Source(str):
    """A Source is where a value came from. Its text is for people, such as "chat.yaml:4"."""

    kind: SourceKind
    recipe: str | None
    """The recipe's name, if the value came from one."""
    is_top_level = False
    """Whether it is at a file's top level, and so reaches every stage that has the key."""

    def __new__(
        cls, text: str, kind: SourceKind = SourceKind.FILE, recipe: str | None = None
    ) -> Self:
        source = super().__new__(cls, text)
        source.kind = kind
        source.recipe = recipe
        return source

    @property
    def is_stated(self) -> bool:
        """Whether a recipe, a file, an argument or an override asked for the value."""
        return self.kind in _STATED

    @property
    def is_given(self) -> bool:
        """Whether it is stated, or an environment variable asked for the value."""
        return self.is_stated or self.kind is SourceKind.VARIABLE

    @property
    def is_for_one_stage(self) -> bool:
        """Whether a stage's own entry or an override gave it. Other sources reach all stages."""
        return self.is_stated and self.kind is not SourceKind.ARGUMENT and not self.is_top_level

    def reworded(self, text: str) -> "Source":
        """Returns a source of the same kind with another text."""
        return Source(text, self.kind, self.recipe)

    def refusal(self, problem: object) -> InputError:
        """Returns the error for a value from here, which says where the user should look."""
        if self.kind is SourceKind.ARGUMENT:
            return InputError(str(problem))
        if self.kind is SourceKind.VARIABLE:
            return InputError(f"{self} is wrong. {problem}")
        if self.kind is SourceKind.PLATFORM:
            return InputError(f"One of the backend's defaults is wrong. {problem}")
        return InputError(f"{self}: {problem}")


CORE = Source("the core's default", SourceKind.CORE)
ARGUMENT = Source("an argument", SourceKind.ARGUMENT)


def implied(reason: str) -> Source:
    """Returns the source of a value that nobody wrote, and that follows from something else."""
    return Source(reason, SourceKind.IMPLIED)

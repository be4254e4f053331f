"""Keeps account of what a damaged file has lost, and refuses the file if that is too much."""

import math
from dataclasses import dataclass, field

from omni_core.api import InputError, Notice

MAX_LOST_SECONDS = 0.5
_SPANS_NAMED = 5


@dataclass
class Damage:
    """Damage records the losses found in one reading of one file."""

    is_allowed: bool = False
    """Whether to keep reading however much is lost, and not refuse past `MAX_LOST_SECONDS`."""
    remedy: str = "Give a whole copy of it."
    spans: list[tuple[float, float]] = field(default_factory=list)
    """In seconds. A span ends at infinity if the file does not say how long it should be."""

    def add(
        self, title: str, start: float, end: float = math.inf, tolerance: float = MAX_LOST_SECONDS
    ) -> None:
        """Records a lost span, and refuses the file if over `tolerance` seconds are lost in all."""
        self.spans.append((start, end))
        lost_seconds = sum(span_end - span_start for span_start, span_end in self.spans)
        if not self.is_allowed and lost_seconds > tolerance:
            raise InputError(
                f"{title} is truncated or damaged: {self._describe_losses()}. {self.remedy}"
            )

    def notice(self) -> Notice | None:
        """Returns the notice that tells a caller what was lost, or None if nothing was."""
        if not self.spans:
            return None
        message = (
            f"The recording is damaged: {self._describe_losses()}. Only what remains was used."
        )
        return Notice(code="damaged_audio", message=message)

    def _describe_losses(self) -> str:
        places = [
            f"from {start:.1f} s to " + ("its end" if end == math.inf else f"{end:.1f} s")
            for start, end in sorted(self.spans)[:_SPANS_NAMED]
        ]
        if len(self.spans) > _SPANS_NAMED:
            places.append(f"in {len(self.spans) - _SPANS_NAMED} more places")
        return "it has lost what was " + " and ".join(places)

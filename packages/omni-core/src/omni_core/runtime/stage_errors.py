"""Records which stage an error came from. It imports no torch, since the command line reads it."""

from omni_core.plugin.errors import OmniError, summarize

_ATTRIBUTE = "omni_stage"


def name_stage_in(error: BaseException, stage_title: str) -> None:
    """Adds a note that names the stage, which any traceback shows. The error keeps its class."""
    if _ATTRIBUTE not in vars(error):  # The requests of one batch may share an error.
        vars(error)[_ATTRIBUTE] = stage_title
        error.add_note(f"In {stage_title.lower()}.")


def summarize_with_stage(error: BaseException) -> str:
    """Returns one line about any error, which names the stage if one raised it."""
    stage_title = vars(error).get(_ATTRIBUTE)
    if stage_title is None or isinstance(error, OmniError):  # omni's own messages say it already.
        return summarize(error)
    return f"{stage_title} failed: {summarize(error)}"

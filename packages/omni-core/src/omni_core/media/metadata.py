"""Words a sample's provenance as AUTOMATIC1111's `parameters` text, and packs that for files.

The text is the prompt, a line that starts with "Negative prompt:", and a last line of settings.
"""

import json
import re
import struct
from dataclasses import replace
from typing import Literal

from omni_core.api import Provenance

ProvenanceLevel = Literal["settings", "prompts", "none"]
"""What a file says of how it was made. Where it may be None, that means "settings"."""

_LABELS = {"guidance_scale": "CFG scale", "strength": "Denoising strength", "vae": "VAE"}
"""The names that other tools know. The rest keep omni's own."""
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_MAX_EXIF_BYTES = 65_000  # A JPEG has room for a little more.
_EXIF_IFD_TAG, _USER_COMMENT_TAG = 0x8769, 0x9286
_LONG_TYPE, _UNDEFINED_TYPE = 4, 7
_CUT_SHORT = " [cut short]"


def parameters_text(
    provenance: Provenance | None,
    level: ProvenanceLevel | None,
    size: tuple[int, int] | None = None,
) -> str | None:
    """Returns the text for a sample's file, or None if the file should have none."""
    if provenance is None or level == "none":
        return None
    prompts = dict(provenance.prompts) if level == "prompts" else {}
    lines = []
    if prompts:
        # ComfyUI needs both lines, even if one is empty.
        lines.append(_escaped(prompts.pop("prompt", "")))
        lines.append(f"Negative prompt: {_escaped(prompts.pop('negative_prompt', ''))}")
    settings = {
        "Steps": provenance.steps,  # Readers find the line by this word, so it goes first.
        "Sampler": provenance.sampler,
        "Schedule type": provenance.schedule,
        "Seed": provenance.seed,
        "Size": size and f"{size[0]}x{size[1]}",
        "Model": provenance.model,
        **provenance.options,
        **provenance.components,
        "Loras": ", ".join(f"{name}: {scale:g}" for name, scale in provenance.loras) or None,
        **prompts,
    }
    fields = [
        f"{_LABELS.get(name, name)}: {_quoted(value)}"
        for name, value in settings.items()
        if value is not None
    ]
    return _NOT_TEXT.sub("\ufffd", "\n".join([*lines, ", ".join(fields)]))


def exif_block(
    provenance: Provenance | None, level: ProvenanceLevel | None, size: tuple[int, int]
) -> bytes:
    """Returns EXIF data with the text as its UserComment, or no bytes if there is no text.

    Prompts that do not fit are cut short, and say so.
    """
    text = parameters_text(provenance, level, size)
    if provenance is None or text is None:
        return b""
    comment = b"UNICODE\0" + text.encode("utf-16-be")
    length = max(map(len, provenance.prompts.values()), default=0)
    while len(comment) > _MAX_EXIF_BYTES and length:
        length = length * 9 // 10
        text = parameters_text(_with_prompts_cut(provenance, length), level, size) or ""
        comment = b"UNICODE\0" + text.encode("utf-16-be")
    # Pillow would give the comment the type BYTE, which AUTOMATIC1111's reader fails on. So these
    # are packed here: a header, and two directories of one entry, each pointing just past itself.
    header = struct.pack(">2sHI", b"MM", 42, 8)
    directory = struct.Struct(">HHHIII")
    second_start = len(header) + directory.size
    first = directory.pack(1, _EXIF_IFD_TAG, _LONG_TYPE, 1, second_start, 0)
    comment_start = second_start + directory.size
    second = directory.pack(1, _USER_COMMENT_TAG, _UNDEFINED_TYPE, len(comment), comment_start, 0)
    return b"Exif\0\0" + header + first + second + comment


def riff_comment(text: str) -> bytes:
    """Returns the chunk that holds a WAV file's comment."""
    comment = text.encode() + b"\0"
    info = b"INFOICMT" + struct.pack("<I", len(comment)) + comment + b"\0" * (len(comment) % 2)
    return b"LIST" + struct.pack("<I", len(info)) + info


def _escaped(prompt: str) -> str:
    """Keeps a prompt's words from being read as the format's own, which has no escapes.

    A no-break space looks the same, and readers do not take it for the space that they look for.
    """
    prompt = prompt.replace("Negative prompt:", "Negative\xa0prompt:")
    return re.sub("^Steps: ", "Steps:\xa0", prompt, flags=re.MULTILINE)


def _quoted(value: object) -> str:
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return json.dumps(text, ensure_ascii=False) if re.search('[,:"\r\n]', text) else text


def _with_prompts_cut(provenance: Provenance, length: int) -> Provenance:
    prompts = {
        name: text if len(text) <= length else text[:length] + _CUT_SHORT
        for name, text in provenance.prompts.items()
    }
    return replace(provenance, prompts=prompts)

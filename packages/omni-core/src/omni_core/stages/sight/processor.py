"""Has a model's own processor turn a prompt and its pictures into the model's inputs."""

import inspect
import re
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from omni_core.api import InputError
from omni_core.internals.processors import count_picture_tokens
from omni_core.plugin.errors import ContextLengthError, summarize, unknown
from omni_core.stages.text.content_parts import accept_plain_content
from omni_core.stages.text.template import ChatTemplate

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_MEDIA_TOKEN_ATTRIBUTE = re.compile(r".*(image|img|vision|video|audio|boi|eoi).*_(token|tag)")
_PROBE_TEXT = "What is this?"
_PROBE_SIZE = (224, 224)
_PROBE_ROOM = 2**20


def has_processor(folder: Path) -> bool:
    """Returns whether a model's folder describes how its pictures are prepared."""
    return any((folder / file).is_file() for file in PROCESSOR_FILES)


def open_processor(name: str, folder: Path, trust_remote_code: bool) -> Any:
    """Returns a model's processor, or its image processor if it has nothing more.

    Raises:
        InputError: It lacks a file or a package, which the message names.
    """
    from transformers import AutoImageProcessor, AutoProcessor, ProcessorMixin

    if not has_processor(folder):
        raise InputError(
            f"{name!r} has no processor for pictures. Download or copy its {PROCESSOR_FILES[0]}."
        )
    processors: Any = AutoProcessor
    image_processors: Any = AutoImageProcessor
    try:
        processor = processors.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if isinstance(processor, ProcessorMixin):
            return processor
        return image_processors.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        # transformers names the package that it lacks, but not always in its first line.
        problem = " ".join(str(error).split())[:400] or summarize(error)
        remedy = "Install the package" if isinstance(error, ImportError) else "Check its files"
        if not find_spec("torchvision"):
            remedy = "Install torchvision, with `omni-core[vision]`"
        raise InputError(
            f"Could not open the processor of {name!r} ({problem}). {remedy}."
        ) from error


def check_processor_options(processor: Any, options: Mapping[str, Any]) -> None:
    """Refuses names in `mm_processor_kwargs` that the processor would ignore with a warning."""
    image_processor = getattr(processor, "image_processor", processor)
    declared = getattr(getattr(image_processor, "valid_kwargs", None), "__annotations__", {})
    known = {*declared, *inspect.signature(processor.__call__).parameters}
    known -= {"images", "text", "videos", "audio", "return_tensors", "args", "kwargs"}
    for name in options.keys() - known:
        raise unknown("key of `mm_processor_kwargs`:", name, known)


def adopt_template(processor: Any, tokenizer: Any) -> None:
    """Gives the stage's tokenizer the processor's chat template, and its placeholders as controls.

    Only a template writes control tokens, so a user's "<image>" then stays text.
    """
    from transformers import AddedToken

    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    for name in _placeholder_names(processor):
        token = added.get(name) or AddedToken(name, normalized=False)
        if not token.special:
            flags = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": token.normalized}
            tokenizer.add_tokens([AddedToken(name, special=True, **flags)], special_tokens=True)
    tokenizer.chat_template = getattr(processor, "chat_template", None) or tokenizer.chat_template
    accept_plain_content(tokenizer)


def _placeholder_names(processor: Any) -> list[str]:
    """Returns the names that mean a picture or other media in the text that a processor reads."""
    if not hasattr(processor, "tokenizer"):
        return []
    added = processor.tokenizer.get_added_vocab()
    names = {
        str(value)
        for attribute, value in vars(processor).items()
        if _MEDIA_TOKEN_ATTRIBUTE.fullmatch(attribute) and str(value) in added
    }
    for attribute in ("image_token", "video_token", "audio_token"):
        if name := getattr(processor, attribute, None):
            names.add(str(name))
    return sorted(names)


class PictureProcessor:
    """A PictureProcessor prepares prompts that have pictures. One thread at a time may process.

    A processor takes only text, in which it reads any token's name as that token. So tokens that
    must stay as they are go in as a filler token, and are put back in its output.
    """

    def __init__(
        self, processor: Any, tokenizer: Any, template: ChatTemplate, options: Mapping[str, Any]
    ) -> None:
        """Learns how the processor and the template mark a picture, by trying one.

        Raises:
            InputError: They cannot prepare a picture.
        """
        self._processor = processor
        self._tokenizer = tokenizer
        self._options = options
        self._control_names = {token: name for name, token in template.controls.items()}
        self._placeholders = _placeholder_names(processor)
        self._filler = f"<{secrets.token_hex(8)}>"
        self._has_tokenizer = hasattr(processor, "tokenizer")
        if self._has_tokenizer:
            processor.tokenizer.add_tokens([self._filler], special_tokens=True)
        self.marks: Counter[int] = Counter()
        """The control tokens that the chat template writes for each picture."""
        self.opening: list[int] = []
        """What the processor puts before a chat, where its template leaves that out."""
        self._prefix = ""
        """Without a chat template: what must be written before the text, for each picture."""
        self._has_own_prompt = False
        """Without a chat template: whether the processor writes a prompt when given no text."""
        self._reads_text = True
        picture = Image.new("RGB", _PROBE_SIZE, "gray")
        self.has_template = bool(tokenizer.chat_template) and self._has_tokenizer
        probe = self._try_chat(template, picture) if self.has_template else self._try_plain(picture)
        self.probe = {
            name: value
            for name, value in probe.items()
            if isinstance(value, Tensor) and not value.is_floating_point() and "pixel" not in name
        }
        """The tokens and sizes of the inputs for a picture and a question, without its pixels."""

    def check_chat(self, tokens: list[int], pictures: int) -> None:
        """Refuses a chat whose template has not written each of its pictures."""
        if any(tokens.count(mark) != count * pictures for mark, count in self.marks.items()):
            raise InputError(
                "This model's chat template leaves out some of the pictures. Put pictures only in "
                "the user's messages, or give fewer."
            )

    def check_plain(self, text: str, pictures: int) -> None:
        """Refuses what a model that has no chat template would not read."""
        if text and not self._reads_text:
            raise InputError("This model reads only a picture. Leave the text out.")
        if pictures > 1 and not self._prefix:
            raise InputError("This model reads one picture at a time. Give only one.")

    def check_room(self, sizes: Sequence[tuple[int, int]], max_model_len: int) -> None:
        """Refuses pictures that cannot fit, where the processor can tell that from their sizes."""
        tokens = count_picture_tokens(self._processor, sizes, self._options)
        if tokens is not None and tokens >= max_model_len:
            raise ContextLengthError(
                f"The pictures come to {tokens} tokens, and the prompt must fit in "
                f"{max_model_len} (`max_model_len`). Give fewer or smaller ones."
            )

    def chat_inputs(self, tokens: list[int], pictures: list[Image.Image]) -> dict[str, Any]:
        """Returns the model's inputs for a chat, which has a placeholder for each picture."""
        text = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        kept: list[int] = []
        own_tokenizer = self._processor.tokenizer
        if own_tokenizer.encode(text, add_special_tokens=False, verbose=False) != tokens:
            text = "".join(self._control_names.get(token, self._filler) for token in tokens)
            kept = [token for token in tokens if token not in self._control_names]
        # This is the rule of the processor's own `apply_chat_template`.
        opens_itself = own_tokenizer.bos_token and text.startswith(own_tokenizer.bos_token)
        options = {"add_special_tokens": False} if opens_itself else {}
        return self._process([pictures], text, kept, **options)

    def plain_inputs(self, text: str, pictures: list[Image.Image]) -> dict[str, Any]:
        """Returns the inputs of a model that has no chat template, for a text that may be empty."""
        kept: list[int] = []

        def keep_as_text(name: re.Match[str]) -> str:
            spelt = self._processor.tokenizer.encode(
                name[0], add_special_tokens=False, split_special_tokens=True
            )
            kept.extend(spelt)
            return self._filler * len(spelt)

        if self._placeholders:
            text = re.sub("|".join(map(re.escape, self._placeholders)), keep_as_text, text)
        if len(pictures) > 1:
            return self._process([pictures], self._prefix * len(pictures) + text, kept)
        if text or not self._has_own_prompt:
            text = self._prefix + text
        return self._process(pictures, text, kept)

    def _process(self, images: Any, text: str, kept: list[int], **options: Any) -> dict[str, Any]:
        if text:
            options["text"] = text
        try:
            output = self._processor(images=images, return_tensors="pt", **options, **self._options)
        except Exception as error:  # It may raise anything, for a picture of an unusual shape.
            raise InputError(f"The model's processor refused this ({summarize(error)}).") from error
        inputs = {name: value for name, value in output.items() if name != "labels"}
        if kept:
            ids = inputs.get("input_ids", torch.empty(0))
            is_filler = ids == self._processor.tokenizer.convert_tokens_to_ids(self._filler)
            if is_filler.sum() != len(kept):
                raise InputError(
                    "Beside pictures, this model's processor cannot keep the name of a control "
                    "token as text. Take it out."
                )
            ids[is_filler] = torch.tensor(kept)
        return inputs

    def _try_chat(self, template: ChatTemplate, picture: Image.Image) -> dict[str, Any]:
        def tokens_with(pictures: int) -> list[int]:
            content = [*[{"type": "image"}] * pictures, {"type": "text", "text": _PROBE_TEXT}]
            return template.tokens([{"role": "user", "content": content}], {}, _PROBE_ROOM)

        try:
            without, tokens = tokens_with(0), tokens_with(1)
        except Exception:  # A template may raise anything.
            without = tokens = []
        if tokens == without or "'image'" in self._tokenizer.decode(tokens):
            raise InputError(
                "The chat template does not write pictures. Give one that does with "
                "--chat-template."
            )
        added = Counter(tokens) - Counter(without)
        names = {self._tokenizer.convert_tokens_to_ids(name) for name in self._placeholders}
        self.marks = Counter({token: count for token, count in added.items() if token in names})
        inputs = self.chat_inputs(tokens, [picture])
        start = self._tokenizer.bos_token_id
        if tokens[0] != start and prompt_tokens_of(inputs)[:1] == [start]:
            self.opening = [start]
        return inputs

    def _try_plain(self, picture: Image.Image) -> dict[str, Any]:
        placeholder = str(getattr(self._processor, "image_token", None) or "")
        self._reads_text = self._has_tokenizer
        if placeholder:
            count = partial(self._count_placeholders, placeholder, picture)
            without_text = count("")
            self._has_own_prompt = without_text > 0
            if not count(_PROBE_TEXT):
                # Either the caller must write it, or any text replaces a prompt that has it.
                with_prefix = count(placeholder + _PROBE_TEXT)
                self._reads_text = without_text in (0, with_prefix)
                self._prefix = placeholder if self._reads_text else ""
        if not self._reads_text:
            return self.plain_inputs("", [picture])
        inputs = self.plain_inputs(_PROBE_TEXT, [picture])
        self._reads_text = not _are_equal(inputs, self.plain_inputs("Other", [picture]))
        return inputs

    def _count_placeholders(self, placeholder: str, picture: Image.Image, text: str) -> int:
        """Returns how many placeholders the processor's output has, or 0 if it refuses the text."""
        try:
            tokens = prompt_tokens_of(self._process([picture], text, []))
        except InputError:
            return 0
        return tokens.count(self._processor.tokenizer.convert_tokens_to_ids(placeholder))


def prompt_tokens_of(inputs: Mapping[str, Any]) -> list[int]:
    """Returns the tokens among a processor's output. A model that reads only pictures has none."""
    ids = inputs.get("input_ids", inputs.get("decoder_input_ids"))
    return [] if ids is None else list(ids[0].tolist())


def _are_equal(inputs: Mapping[str, Any], others: Mapping[str, Any]) -> bool:
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    return all(torch.equal(value, others[name]) for name, value in tensors.items())

"""Makes a language model's tokenizer, end tokens and sampling defaults from its GGUF file.

transformers' own reader splits text in GPT-2's way wherever it does not know the file's, as for
SmolLM, and drops control tokens that are not ASCII, as DeepSeek's are. Both give other tokens.
"""

import logging
from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from omni_core.api import InputError
from omni_core.checkpoints.quantized.gguf_file import GgufFile
from omni_core.checkpoints.quantized.mapping import damaged

log = logging.getLogger("omni_core")

_SPACE = "\u2581"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEADER = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEADER}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEADER}{_UPPER}*{_LOWER}+{ending}|{_LEADER}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


@dataclass(frozen=True)
class _Splitting:
    """How a byte-level tokenizer cuts text into words. The file has only a name for this."""

    patterns: tuple[str, ...]
    keeps_known_words: bool = False
    """Whether a word that is a token stays whole, even if no merges would make it."""
    composes: bool = False
    """Whether text is first put in Unicode's NFC."""
    adds_bos: bool = False
    """What holds if the file does not say."""


_LLAMA3 = _Splitting((_words(r"\p{N}{1,3}"),), keeps_known_words=True, adds_bos=True)
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2_WORDS,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2_WORDS))),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), _LLAMA3),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _Splitting(_LLAMA3.patterns)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_words(r"\p{N}"),), composes=True)),
    "tekken": _Splitting((_cased_words(r"\p{N}"),), keeps_known_words=True, adds_bos=True),
    "gpt-4o": _Splitting((_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?"),)),
}
_SPECIAL_TOKEN_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_END_TOKEN_NAMES = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"),
    *("<end_of_turn>", "<eos>"),
}
"""A file records one end token, and a model often has several. llama.cpp too knows them by name."""
_SAMPLING_FIELDS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def tokenizer_of(file: GgufFile) -> Any:
    """Returns the transformers tokenizer that a file describes, with its chat template."""
    from transformers import PreTrainedTokenizerFast

    tokens, types = _vocabulary(file)
    kind = file.metadata.get("tokenizer.ggml.model")
    if kind == "gpt2":
        splitting = _splitting(file)
        tokenizer, adds_bos = _byte_level(file, tokens, splitting), splitting.adds_bos
    elif kind == "llama":
        tokenizer, adds_bos = _sentencepiece(file, tokens, types), True
    else:
        raise _unknown_tokenizer(file, f"a tokenizer of the kind {kind!r:.40}")
    tokenizer.add_tokens(_added_tokens(file, tokens, types))

    ids = {name: _token_id(file, key) for name, key in _SPECIAL_TOKEN_KEYS.items()}
    special = {name: tokens[index] for name, index in ids.items() if index is not None}
    adds = {"bos": adds_bos, "eos": False}
    added = [
        name
        for name, default in adds.items()
        if name in special and file.metadata.get(f"tokenizer.ggml.add_{name}_token", default)
    ]
    tokenizer.post_processor = TemplateProcessing(
        single=[piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in added],
        special_tokens=[
            {"id": name, "ids": [ids[name]], "tokens": [special[name]]} for name in added
        ],
    )
    wrapper_class: Any = PreTrainedTokenizerFast
    return wrapper_class(
        tokenizer_object=tokenizer,
        chat_template=_chat_templates(file),
        **{f"{name}_token": token for name, token in special.items()},
    )


def generation_fields(file: GgufFile) -> dict[str, Any]:
    """Returns the fields of the model's `GenerationConfig`: its end tokens, and how it samples."""
    tokens = _array(file, "tokens", str)
    end_ids = {_token_id(file, key) for key in ("eos", "eot", "eom")}
    end_ids |= {index for index, token in enumerate(tokens) if token in _END_TOKEN_NAMES}
    fields: dict[str, Any] = {}
    for key, value in file.metadata.items():
        name = key.removeprefix("general.sampling.")
        if name in _SAMPLING_FIELDS and name != key:
            # A float32 such as 0.699999988 was written as 0.7.
            fields[_SAMPLING_FIELDS[name]] = round(value, 6) if isinstance(value, float) else value
        elif name != key:
            log.warning("%s suggests %s = %.40r, which omni does not apply.", file.path, key, value)
    is_sampled = fields.keys() - {"repetition_penalty"} and fields.get("temperature") != 0
    return fields | {
        "do_sample": bool(is_sampled),
        "eos_token_id": sorted(index for index in end_ids if index is not None),
    }


def _vocabulary(file: GgufFile) -> tuple[list[str], list[int]]:
    """Returns the tokens and their types. Some files fail to mark end tokens as control tokens."""
    tokens = _array(file, "tokens", str)
    types: list[int] = [TokenType.NORMAL] * len(tokens)
    if "tokenizer.ggml.token_type" in file.metadata:
        types = _array(file, "token_type", int, len(tokens))
    return tokens, [
        TokenType.CONTROL if token in _END_TOKEN_NAMES else token_type
        for token, token_type in zip(tokens, types, strict=True)
    ]


def _array(file: GgufFile, name: str, item_type: type, length: int | None = None) -> list[Any]:
    items = file.metadata.get(f"tokenizer.ggml.{name}")
    is_usable = isinstance(items, list) and items and isinstance(items[0], item_type)
    if not isinstance(items, list) or not is_usable or length not in (None, len(items)):
        raise damaged(file.path, f"its tokenizer.ggml.{name} is missing or incomplete")
    return items


def _token_id(file: GgufFile, name: str) -> int | None:
    key = f"tokenizer.ggml.{name}_token_id"
    index = file.metadata.get(key)
    if index is None and file.metadata.get("tokenizer.ggml.model") == "llama":
        index = {"unknown": 0, "bos": 1, "eos": 2}.get(name)  # These are SentencePiece's defaults.
    if index in (None, -1, 2**32 - 1):
        return None
    if type(index) is not int or not 0 <= index < len(file.metadata["tokenizer.ggml.tokens"]):
        raise damaged(file.path, f"its {key} is {index!r:.40}, which is no token")
    return index


def _splitting(file: GgufFile) -> _Splitting:
    name = str(file.metadata.get("tokenizer.ggml.pre"))
    if name not in _SPLITTINGS:
        raise _unknown_tokenizer(file, f"the pre-tokenizer {name!r:.40}")
    return _SPLITTINGS[name]


def _byte_level(file: GgufFile, tokens: list[str], splitting: _Splitting) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [merge.partition(" ")[::2] for merge in _array(file, "merges", str)]
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=splitting.keeps_known_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(file: GgufFile, tokens: list[str], types: list[int]) -> Tokenizer:
    """SentencePiece joins whichever two neighbours make the token that has the best score."""
    scores = _array(file, "scores", float, len(tokens))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = []
    for index in sorted(range(len(tokens)), key=lambda index: -scores[index]):
        if types[index] == TokenType.NORMAL:
            token = tokens[index]
            for cut in range(1, len(token)):
                if token[:cut] in vocabulary and token[cut:] in vocabulary:
                    merges.append((token[:cut], token[cut:]))
    unknown_id = _token_id(file, "unknown")
    unknown = None if unknown_id is None else tokens[unknown_id]
    model = BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.metadata.get("tokenizer.ggml.add_space_prefix", True):
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _added_tokens(file: GgufFile, tokens: list[str], types: list[int]) -> list[AddedToken]:
    """Returns the tokens that are matched whole, before the text is split."""
    # Phi-3's markers swallow the blanks after them, which its files do not record.
    is_phi3 = file.architecture == "phi3" and file.metadata["tokenizer.ggml.model"] == "llama"
    added = []
    for token, token_type in zip(tokens, types, strict=True):
        is_special = token_type in (TokenType.CONTROL, TokenType.UNKNOWN)
        if is_special or token_type == TokenType.USER_DEFINED:
            strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, special=is_special, normalized=False, rstrip=strips))
    return added


def _chat_templates(file: GgufFile) -> str | dict[str, str] | None:
    prefix = "tokenizer.chat_template."
    default = file.metadata.get("tokenizer.chat_template")
    named = {
        key.removeprefix(prefix): template
        for key, template in file.metadata.items()
        if key.startswith(prefix)
    }
    return named | {"default": default} if named and default else default


def _unknown_tokenizer(file: GgufFile, what: str) -> InputError:
    return InputError(
        f"{file.path} has {what}, which omni does not know, so it would read text wrongly. Give "
        "the model's original folder or id for its tokenizer, and this file as "
        """--quantization '{"file": "FILE"}'."""
    )

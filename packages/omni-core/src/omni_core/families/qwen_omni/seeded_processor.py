"""Builds the Qwen Omni processors, with the real special tokens and a vocabulary of bytes."""

from typing import Any

_ROLES = ("system", "user", "assistant")  # Qwen3's Talker finds a turn by its role's one token.
_MEDIA_TOKEN_NAMES = (
    "audio_bos",
    "audio",
    "audio_eos",
    "vision_bos",
    "image",
    "video",
    "vision_eos",
)
_MEDIA_TOKENS = {
    "3": "audio_start audio_pad audio_end vision_start image_pad video_pad vision_end",
    "2.5": "audio_bos AUDIO audio_eos vision_bos IMAGE VIDEO vision_eos",
}
_QWEN2_5_SYSTEM = (
    "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
)
_CHAT_TEMPLATE = (
    "{%% for message in messages %%}<|im_start|>{{ message.role }}\n"
    "{%% if message.content is string %%}{{ message.content }}"
    "{%% else %%}{%% for part in message.content %%}"
    "{%% if part.type == 'image' or 'image' in part or 'image_url' in part %%}"
    "%(vision_bos)s%(image)s%(vision_eos)s"
    "{%% elif part.type == 'audio' or 'audio' in part or 'audio_url' in part %%}"
    "%(audio_bos)s%(audio)s%(audio_eos)s"
    "{%% elif part.type == 'video' or 'video' in part %%}%(vision_bos)s%(video)s%(vision_eos)s"
    "{%% elif 'text' in part %%}{{ part.text }}{%% endif %%}"
    "{%% endfor %%}{%% endif %%}<|im_end|>\n{%% endfor %%}"
    "{%% if add_generation_prompt %%}<|im_start|>assistant\n{%% endif %%}"
)


def processor_of(version: str) -> Any:
    """Returns the processor for the version "3" or "2.5"."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    library: Any = transformers
    media = {
        name: f"<|{token}|>"
        for name, token in zip(_MEDIA_TOKEN_NAMES, _MEDIA_TOKENS[version].split(), strict=True)
    }
    merges = [(role[:end], role[end]) for role in _ROLES for end in range(1, len(role))]
    words = [*sorted(ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"]
    tokenizer = library.Qwen2Tokenizer(
        vocab={word: number for number, word in enumerate(words)},
        merges=merges,
        eos_token="<|im_end|>",
        extra_special_tokens={f"{name}_token": token for name, token in media.items()},
    )
    others = ["<|im_start|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"]
    tokenizer.add_tokens(others, special_tokens=True)
    patch = 16 if version == "3" else 14
    size = {"shortest_edge": 16 * patch**2, "longest_edge": 256 * patch**2}
    processor_class = (
        library.Qwen3OmniMoeProcessor if version == "3" else library.Qwen2_5OmniProcessor
    )
    chat_template = _CHAT_TEMPLATE % media
    if version == "2.5":
        chat_template = _QWEN2_5_SYSTEM + chat_template
    return processor_class(
        image_processor=library.Qwen2VLImageProcessor(patch_size=patch, size=size),
        video_processor=library.Qwen2VLVideoProcessor(patch_size=patch, size=size),
        feature_extractor=library.WhisperFeatureExtractor(feature_size=128),
        tokenizer=tokenizer,
        chat_template=chat_template,
    )

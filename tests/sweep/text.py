"""One small vocabulary for every text encoder, with the tokenizer and processors that use it."""

import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

_SPECIAL = [
    *("<pad>", "<unk>", "<s>", "</s>", "<image>", "<|im_start|>", "<|im_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
]
_WORDS = "a red cat sits on the old mat two blue dogs run in deep snow system user assistant , . \n"
IDS = {token: index for index, token in enumerate([*_SPECIAL, *_WORDS.split(" ")])}
TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
VISION_TOKENS = {
    "image_token_id": IDS["<|image_pad|>"],
    "video_token_id": IDS["<|video_pad|>"],
    "vision_start_token_id": IDS["<|vision_start|>"],
    "vision_end_token_id": IDS["<|vision_end|>"],
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for item in message.content %}{% if item.type == 'text' %}{{ item.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def tokenizer(length=77, template="$A </s>", **options):
    """Returns a stand-in for any tokenizer, with a token for each word, mark and line break.

    That is near enough to the real ones for pipelines that drop a template by its length in tokens.
    """
    core = Tokenizer(models.WordLevel(IDS, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+|[^\w\s]|\n"), "removed", invert=True)
    core.add_special_tokens(_SPECIAL)
    ends = [(token, IDS[token]) for token in ("<s>", "</s>")]
    core.post_processor = processors.TemplateProcessing(single=template, special_tokens=ends)
    names = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        model_max_length=length,
        **{**names, "chat_template": CHAT_TEMPLATE, **options},
    )


def chat_tokenizer(**options):
    """Returns the tokenizer of a language model, which adds no token of its own."""
    return tokenizer(4096, "$A", **options)


def qwen_processor(kind="Qwen2VLProcessor", patch_size=14):
    """Returns a processor that scales any picture down to a few patches."""
    area = (2 * patch_size) ** 2
    sizes = {"patch_size": patch_size, "size": {"shortest_edge": area, "longest_edge": 6 * area}}
    videos = "Qwen3VLVideoProcessor" if kind == "Qwen3VLProcessor" else "Qwen2VLVideoProcessor"
    return getattr(transformers, kind)(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer=chat_tokenizer(),
        video_processor=getattr(transformers, videos)(),
        chat_template=CHAT_TEMPLATE,
    )

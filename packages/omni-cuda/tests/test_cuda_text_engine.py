"""A seeded language model through the text engine, on the GPU, judged by transformers on a CPU."""

import pytest
import torch
import transformers

from omni_core import Omni, explain
from omni_core.api import Text
from omni_core.testing import seeded

PROMPTS = ["a red cat", "the quick brown fox jumps over the lazy dog, " * 3]
TOKENS = 24


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("quantization", "kernel", "allowed_gap"),
    [
        (None, "triton.rope", 0.01),
        ("int8", "triton.int8_linear", 0.02),
        ("fp8", "triton.fp8_linear", 0.1),
        ("int4", "triton.weight_only_linear", 0.3),
    ],
)
def test_greedy_tokens_are_the_likeliest(quantization, kernel, allowed_gap, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "num_attention_heads": 4}
    config = transformers.Qwen2Config(**seeded.DECODER | sizes, initializer_range=0.05)
    model, tokenizer = transformers.Qwen2ForCausalLM(config).eval(), seeded.qwen_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    answers = [[] for _ in PROMPTS]
    with Omni(str(tmp_path), platform="cuda", quantization=quantization) as omni:
        for chunk in omni.stream(PROMPTS, temperature=0, min_tokens=TOKENS, max_tokens=TOKENS):
            if isinstance(chunk, Text):
                answers[chunk.request] += chunk.tokens
        assert kernel in explain(omni)

    for prompt, answer in zip(PROMPTS, answers, strict=True):
        chat = [{"role": "user", "content": prompt}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        logits = model(torch.tensor([given + answer])).logits[0, -TOKENS - 1 : -1]
        logits[:, tokenizer.eos_token_id] = logits.min()  # `min_tokens` forbids it.
        # How far each token's logit is below the best. A token drawn at random would give 2.8.
        gaps = (logits.amax(1) - logits[range(TOKENS), answer]) / logits.std(1)
        assert gaps.mean() < allowed_gap

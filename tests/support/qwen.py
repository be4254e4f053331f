"""Inputs for the Qwen Omni models, and what transformers' own Thinker makes of them."""

import numpy as np
import torch
import transformers
from PIL import Image

from omni_core.families.qwen_omni import seeded as checkpoints

QUESTION = "What do you make of this?"
LENGTH = 12


def picture(seed, size=(96, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


def sound(seed, seconds=1.3):
    """It passes through a 16-bit file unchanged."""
    noise = np.random.default_rng(seed).integers(-(2**14), 2**14, int(16000 * seconds))
    return (noise / 2**15).astype(np.float32), 16000


class StockThinker:
    def __init__(self, name, folder):
        self.folder = getattr(checkpoints, f"save_{name}")(folder)
        self.stock = checkpoints.load_stock(folder)
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.layer = getattr(self.stock.config.talker_config, "accept_hidden_layer", -1)

    def expected(self, media, question=QUESTION, length=LENGTH, later=()):
        """The answer's tokens, and what `generate` hands to the Talker. `later` are more turns."""
        kinds = ["image" if isinstance(item, Image.Image) else "audio" for item in media]
        content = [*({"type": kind} for kind in kinds), {"type": "text", "text": question}]
        inputs = self.processor(
            text=self.processor.tokenizer.apply_chat_template(
                [{"role": "user", "content": content}, *later],
                chat_template=self.processor.chat_template,
                add_generation_prompt=True,
                tokenize=False,
            ),
            images=[item for item in media if isinstance(item, Image.Image)] or None,
            audio=[item[0] for item in media if isinstance(item, tuple)] or None,
            return_tensors="pt",
        )
        inputs.pop("num_audio_tokens", None)
        made = self.stock.thinker.generate(
            **inputs, max_new_tokens=length, output_hidden_states=True, return_dict_in_generate=True
        )
        rows = {
            name: torch.cat([step[layer][0] for step in made.hidden_states])
            for name, layer in (("embeddings", 0), ("hidden", self.layer))
        }
        return made.sequences[0, -length:].tolist(), {"ids": made.sequences[0, :-1], **rows}

    def text(self, *arguments, **options):
        tokens, _ = self.expected(*arguments, **options)
        return self.processor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

"""Defines what the Thinker hands to the Talker: `Tensors` chunks with a row for each token.

The tensors are on the host.

| Key | Shape | Holds |
|---|---|---|
| `ids` | [rows] | the tokens; a picture or a sound is a run of its placeholder |
| `embeddings` | [rows, width] | transformers' `hidden_states[0]`, encoders' outputs included |
| `hidden` | [rows, width] | its `hidden_states[hidden_layer(config)]` |

The first chunk is the whole prompt, however much of it was cached. If the prompt has pictures or
sounds, it also has what `get_rope_index` needs: `image_grid_thw` [pictures, 3], and
`audio_feature_lengths` [sounds].

Each later chunk has one or more rows of the answer, and the stream's end is the answer's. As in
transformers, the last token has no row, since the Thinker never reads it. So there may be none.
"""

from typing import Any

IDS = "ids"
EMBEDDINGS = "embeddings"
HIDDEN = "hidden"
GRIDS = "image_grid_thw"
AUDIO_LENGTHS = "audio_feature_lengths"


def hidden_layer(config: Any) -> int:
    """Returns the index of the Thinker's hidden states that the Talker reads.

    Qwen3-Omni's reads a middle layer, and Qwen2.5-Omni's the last, after its norm.
    """
    return int(getattr(config.talker_config, "accept_hidden_layer", -1))

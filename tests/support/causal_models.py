"""Tiny seeded models of any of transformers' causal classes, and what stock `generate` makes."""

import queue
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from omni_core.stages.text.engine import Sampling

VOCABULARY = 160
_SIZES = {
    32: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim "
    "lru_width attention_hidden_size input_embedding_size output_embedding_size embed_dim "
    "hidden_size_global mamba_d_ssm",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff dim_ff "
    "ffn_hidden_size shared_intermediate_size intermediate_size_mlp dense_intermediate_size "
    "feed_forward_size mlp_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank "
    "q_lora_rank moe_shared_expert_intermediate_size o_lora_rank hidden_size_per_layer_input "
    "shared_experts_intermediate_size index_head_dim expert_intermediate_size",
    8: "head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim d_head dim_head kv_channels "
    "linear_key_head_dim linear_value_head_dim linear_head_dim state_size mamba_d_state "
    "ssm_state_size chunk_size mamba_chunk_size rotary_dim attention_head_size global_head_dim "
    "sliding_window attention_chunk_size attention_window_size window_size swa_head_dim "
    "index_topk laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads mamba_n_heads "
    "num_decoder_attention_heads num_encoder_attention_heads index_n_heads zero_expert_num "
    "swa_num_attention_heads swa_num_key_value_heads num_hidden_layers num_layers n_layer "
    "n_layers decoder_layers encoder_layers num_decoder_layers num_encoder_layers num_blocks depth",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k moe_top_k top_k_experts o_groups",
    1: "n_group num_group num_expert_group topk_group n_groups mamba_n_groups "
    "first_k_dense_replace",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
"""By a small size, the names under which configurations have a large one."""


@cache
def word_tokenizer():
    """Its words are `w1`, `w2` and so on, each with that id. Any other is `a`, with id 0."""
    ids = {"a": 0} | {f"w{i}": i for i in range(1, VOCABULARY)}
    words = Tokenizer(models.WordLevel(ids, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def tiny_settings(config_class):
    """The arguments that make a configuration small, and keep what sets its architecture apart."""
    default = config_class()
    usual = vars(default)
    settings = {
        name: size
        for size, names in _SIZES.items()
        for name in names.split()
        if type(usual.get(name)) is int and usual[name] > 0
    }
    for name, size in {"head_dim": 8, "num_key_value_heads": 4, "num_experts_per_tok": 2}.items():
        if name in usual:  # Some have no default.
            settings[name] = size
    kinds = list(dict.fromkeys(usual.get("layer_types") or ()))
    if kinds:
        settings["layer_types"] = (kinds * 4)[:4]
    for name, token in {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}.items():
        if name in usual:
            settings[name] = token
    for name, value in {"is_decoder": True, "initializer_range": 0.2, "init_std": 0.2}.items():
        if name in usual:
            settings[name] = value
    for name in config_class.sub_configs:
        if isinstance(part := usual.get(name), transformers.PreTrainedConfig):
            settings[name] = tiny_settings(type(part)) | {"model_type": part.model_type}
    return settings


def merged(settings, changes):
    nested = {
        name: merged(settings[name], value)
        for name, value in changes.items()
        if isinstance(value, dict) and isinstance(settings.get(name), dict)
    }
    return settings | changes | nested


def save_tiny(folder, model_type, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    # One that is given its language model may have no valid default.
    usual = {} if "text_config" in changes else tiny_settings(config_class)
    config = config_class(**merged(usual, changes))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < 2e7, f"It has {size} parameters."
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        config.architectures = model.config.architectures
        config.save_pretrained(folder)  # The class is found only through the larger model's.
    word_tokenizer().save_pretrained(folder)
    return folder


def load_stock(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def prompt_of(length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(5, VOCABULARY - 20, [length], generator=generator).tolist()


def stock_answer(model, prompt, length):
    """Greedy tokens, and the log-probability of each."""
    ids = torch.tensor([prompt])
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=length,
        do_sample=False,
        eos_token_id=None,
        forced_eos_token_id=None,
        suppress_tokens=None,
        begin_suppress_tokens=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, len(prompt) :].tolist()
    steps = zip(output.logits, tokens, strict=True)
    return tokens, [float(logits[0].log_softmax(0)[token]) for logits, token in steps]


class Pending:
    """An answer that an engine is making. `log` gets its name at each of its tokens."""

    def __init__(self, engine, prompt, length, log=None, name=None, **sampling):
        self._deliveries = queue.SimpleQueue()

        def deliver(delivery):
            if log is not None:
                log.append(name)
            self._deliveries.put(delivery)

        sampling = Sampling(**{"seed": 0, "max_tokens": length, "logprobs": 0, **sampling})
        self.abort = engine.submit(prompt, sampling, deliver)

    def next(self):
        delivery = self._deliveries.get(timeout=120)
        if isinstance(delivery, BaseException):
            raise delivery
        return delivery

    def result(self):
        """Its tokens, and the log-probability of each."""
        tokens, logprobs = [], []
        while True:
            self.last = self.next()
            tokens += self.last.ids
            logprobs += [step.chosen for step in self.last.logprobs]
            if self.last.finish_reason:
                return tokens, logprobs


def assert_same(answer, expected, tolerance=2e-3):
    assert answer[0] == expected[0]
    torch.testing.assert_close(answer[1], expected[1], atol=tolerance, rtol=0)

"""Small tokenizers, and answers that are drawn under a grammar from random logits."""

import string
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.grammar import GrammarCompiler, json_expression
from omni_core.stages.text.sampler import Sampler, TokenDraw, sample_on_host

ENDS = frozenset({0, 1})
_SPECIAL = ["<end>", "<other end>", "<call>"]
_PIECES = ['{"', '":', '",', '"}', "\\u0061", "\\ud800", "\\u0000", "99", "00", "02-29", ":60"]


@cache
def small_tokenizer(kind="bytes"):
    """A token for each character, and a few that lead into JSON's corners."""
    if kind == "bytes":
        tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
        splitting = pre_tokenizers.ByteLevel(add_prefix_space=False)
        decoder = decoders.ByteLevel()
    else:
        tokens = [*string.printable[:94], "▁", '▁"', "é"]
        splitting, decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    if kind == "byte fallback":
        tokens += [f"<0x{byte:02X}>" for byte in range(256)]
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    if kind == "word pieces":
        decoder = decoders.WordPiece()
    vocabulary = {token: index for index, token in enumerate([*_SPECIAL, *tokens, *_PIECES])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=kind == "byte fallback"))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitting, decoder
    tokenizer.add_special_tokens(_SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_SPECIAL[0])


@cache
def small_compiler(kind="bytes"):
    return GrammarCompiler(small_tokenizer(kind), len(small_tokenizer(kind)), ENDS)


def grammar_of(schema, strict=True):
    return f"start: {json_expression(schema, strict=strict)}\n"


def random_answer(grammar, seed, kind="bytes", sample=sample_on_host, padding=0, **options):
    """Returns the tokens of an answer without its end token, or None if it ran out of tokens."""
    tokenizer = small_tokenizer(kind)
    options = {"temperature": 1.0, "max_tokens": 150, "stop_token_ids": ENDS, **options}
    sampler = Sampler(Sampling(seed=seed, grammar=grammar, **options), small_compiler(kind))
    logits = torch.zeros(1, len(tokenizer) + padding)
    logits[0, tokenizer.convert_tokens_to_ids([*'"]},', *_PIECES, *_SPECIAL])] = 2.0
    logits[0, tokenizer.convert_tokens_to_ids('"')] = 4.0
    logits[0, len(tokenizer) :] = 50.0
    tokens = [5, 6]
    for generated in range(options["max_tokens"]):
        (token,) = sample(logits.clone(), [TokenDraw(sampler, tokens, generated)])
        if isinstance(token, Exception):
            raise token
        if token in ENDS:
            return tokens[2:]
        tokens.append(token)
    return None

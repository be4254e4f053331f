"""vLLM's CPU worker, with torch in place of its compiled operators.

They serve causal decoders, without speculation. `slots` gives each batch row's place in the
tables of request state, and `starts` where its tokens begin in the flattened batch.
"""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention, silu
from vllm import _cpu_ops
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.worker.cpu_worker import CPUWorker


class TorchWorker(CPUWorker):
    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes or 2**29  # Not most of the machine's.


CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [16])
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.compiler.set_stance("force_eager")


def operator(function):
    """Installs a function in place of vLLM's compiled operator of the same name."""
    assert hasattr(_cpu_ops, function.__name__)
    setattr(_cpu_ops, function.__name__, function)


def rows(slots, starts):
    """Returns each batch row's slot, and where its tokens begin and end."""
    bounds = starts.tolist()
    return [(slot, bounds[row], bounds[row + 1]) for row, slot in enumerate(slots.tolist())]


@operator
def gather_block_table_cpu(table, output, slots, counts, padded):
    for row, slot in enumerate(slots.tolist()):
        output[row, : counts[slot]] = table[slot, : counts[slot]]


@operator
def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, size, enabled, pad):
    mapping.fill_(pad)
    for slot, begin, end in rows(slots, starts):
        mapping[begin:end] = (
            table[slot, positions[begin:end] // size] * size + positions[begin:end] % size
        )


@operator
def prepare_prefill_inputs_cpu(ids, lookahead, slots, starts, tokens, prefill, computed):
    for slot, begin, end in rows(slots, starts):
        done = int(computed[slot])
        if done < prefill[slot]:
            ids[begin:end] = tokens[slot, done : done + end - begin]


@operator
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (slot, begin, end) in enumerate(rows(slots, starts)):
        positions[begin:end] = torch.arange(end - begin) + computed[slot]
        lengths[row] = computed[slot] + end - begin


@operator
def prepare_mrope_positions_cpu(positions, prompts, deltas, slots, starts, prefill, computed):
    for slot, begin, end in rows(slots, starts):
        done = int(computed[slot])
        prompt_positions = prompts[3 * slot : 3 * slot + 3]
        later = torch.arange(done, done + end - begin) + deltas[slot]
        positions[:, begin:end] = (
            prompt_positions[:, done : done + end - begin] if done < prefill[slot] else later
        )


@operator
def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prefill, *_):
    for row, (slot, _, end) in enumerate(rows(slots, starts)):
        if lengths[row] > prefill[slot]:
            ids[end - 1] = int(last[slot])
    return starts[1 : len(slots) + 1].long() - 1


@operator
def post_update_cpu(slots, computed, last, bins, sampled, counts, rejected, starts, tokens, total):
    for row, (slot, begin, end) in enumerate(rows(slots, starts)):
        if slot < 0:
            continue
        if counts[row]:
            last[slot] = tokens[slot, total[slot]] = token = int(sampled[row, 0])
            total[slot] += 1
            if bins is not None:
                bins[slot, token] += 1
        computed[slot] += end - begin - rejected[row]


@operator
def apply_logit_bias_cpu(logits, slots, positions, *tables):
    _, _, bias_counts, biased, biases, min_lengths, stop_counts, _, stops, _ = tables
    for row, slot in enumerate(slots.tolist()):
        count = bias_counts[slot]
        logits[row, biased[slot, :count].long()] += biases[slot, :count]
        if positions[row] + 1 < min_lengths[slot]:
            logits[row, stops[slot, : stop_counts[slot]].long()] = -torch.inf


@operator
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    scores = logits.double()
    for row, slot in enumerate(slots.tolist()):
        if temperature := float(temperatures[slot]):
            seed = hash((int(seeds[slot]), int(positions[row])))
            noise = torch.empty_like(scores[row]).exponential_(
                generator=torch.Generator().manual_seed(seed)
            )
            scores[row] = scores[row] / (temperature if apply_temperature else 1) - noise.log()
    return scores.argmax(-1)


@operator
def cpu_attn_get_scheduler_metadata(**_):
    return None


@operator
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, mapping, *_, **__):
    size = key_cache.shape[2]
    (kept,) = torch.where(mapping >= 0)
    for new, cache in (key, key_cache), (value, value_cache):
        cache[mapping[kept] // size, :, mapping[kept] % size] = new[kept]


@operator
def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **_
):
    size = key_cache.shape[2]
    for row, begin, end in rows(torch.arange(len(query_start_loc) - 1), query_start_loc):
        length = int(seq_lens[row])
        blocks = block_table[row, : math.ceil(length / size)]
        key, value = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        mask = torch.ones(end - begin, length, dtype=torch.bool).tril(length - (end - begin))
        output[begin:end] = scaled_dot_product_attention(
            query[None, begin:end].transpose(1, 2), key, value, mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


@operator
def cpu_prepack_moe_weight(weight, isa):
    return weight


@operator
def cpu_fused_moe(output, x, first, second, first_bias, second_bias, weights, experts, *_):
    gate, up = torch.einsum("th,tkih->tki", x, first[experts]).chunk(2, -1)
    output[:] = torch.einsum("tk,tki,tkhi->th", weights, silu(gate) * up, second[experts])

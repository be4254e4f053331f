"""Stands in for an Ascend NPU. torch itself enforces torch_npu's schemas."""

import sys
from contextlib import contextmanager
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[3] / "tests"))
from support import stand_ins
from support.stand_ins import require

SCHEMAS = [
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
    "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., "
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
    "int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None, "
    "int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    'bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, '
    "int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half', "
    "Tensor? rotate=None) -> Tensor",
    "npu_swiglu(Tensor input, int dim=-1) -> Tensor",
    "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, "
    'int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor)',
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, "
    "Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, "
    "int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None, "
    "int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
    "npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, "
    "Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None, "
    "SymInt[]? actual_seq_lengths_kv=None, Tensor? dequant_scale1=None, "
    "Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, "
    "Tensor? quant_offset2=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, "
    "Tensor? key_antiquant_scale=None, Tensor? key_antiquant_offset=None, "
    "Tensor? value_antiquant_scale=None, Tensor? value_antiquant_offset=None, "
    "Tensor? block_table=None, Tensor? query_padding_size=None, Tensor? kv_padding_size=None, "
    "Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, "
    "SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None, "
    "Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0, "
    'int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", '
    "int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0, "
    "int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0, "
    "bool softmax_lse_flag=False) -> (Tensor, Tensor)",
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, "
    "Tensor(b!) value_cache, Tensor slot_mapping, *, Tensor? compress_lens=None, "
    "Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, str? cache_mode='PA_NZ') -> ()",
]
SCALAR_TYPES = {5: torch.float16, 15: torch.bfloat16}  # A dtype reaches an `int` as its number.
DTYPES = (*stand_ins.HALF, torch.float32)


# fmt: off
def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None,
    scale=1.0, keep_prob=1.0, pre_tockens=None, next_tockens=None, inner_precise=0, prefix=None,
    actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0,
):
    require(query.dtype in DTYPES and query.shape[-1] <= 768, "unsupported dtype or head size")
    require(head_num == query.shape[-2] <= 256 and key.shape == value.shape, "unsupported heads")
    require(pse is padding_mask is prefix is None and keep_prob == 1, "not modelled")
    options = {}
    if atten_mask is not None:  # Without a mask the mode is ignored.
        require(atten_mask.dtype in (torch.bool, torch.uint8), "the mask must be boolean")
        if sparse_mode in (2, 3):
            compressed = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
            require(torch.equal(atten_mask.bool(), compressed), "this mode needs the fixed mask")
            options = {"causal": True, "top_left": sparse_mode == 2}
        else:
            batch, queries, heads, _ = query.shape
            allowed = [(), (1, 1), (batch, 1), (batch, heads)]
            shapes = [(*lead, queries, key.shape[1]) for lead in allowed]
            require(sparse_mode == 1 and atten_mask.shape in shapes, "unsupported mask shape")
            options = {"blocked": atten_mask.bool()}

    def one(q, k, v):
        return stand_ins.attention(q, k, v, scale, **options)

    if input_layout == "TND":
        require(0 < len(actual_seq_qlen) <= 1024, "too many sequences")
        require(actual_seq_qlen[0] and actual_seq_kvlen[0], "the ends have no leading zero")
        offsets = [0, *actual_seq_qlen], [0, *actual_seq_kvlen]
        output = stand_ins.by_sequence(one, query, key, value, *offsets)
    else:
        require(input_layout == "BSND", "not modelled")
        output = one(query, key, value)
    return output, torch.empty(0), torch.empty(0), torch.empty(0), 0, 0, 0


def npu_fused_infer_attention_score(
    query, key, value, *, atten_mask=None, actual_seq_lengths=None, actual_seq_lengths_kv=None,
    block_table=None, num_heads=1, scale=1.0, input_layout="BSH", num_key_value_heads=0,
    sparse_mode=0, block_size=0,
):
    require((input_layout, sparse_mode) == ("TND", 3) and block_table is not None, "not modelled")
    require(all(x.is_contiguous() for x in (query, key, value)), "tensors must be contiguous")
    require(query.dtype in stand_ins.HALF and query.shape[2] in (64, 128, 192), "unsupported query")
    key_heads = num_key_value_heads or num_heads
    require(num_heads == query.shape[1] <= min(256, 64 * key_heads), "unsupported heads")
    require(block_size in (128, 256, 384, 512), "unsupported block size")
    block_shape = (block_size, key_heads * query.shape[2])
    require(key.shape[1:] == value.shape[1:] == block_shape, "a cache is [blocks, tokens, width]")
    compressed = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    require(torch.equal(atten_mask.bool(), compressed), "this mode needs the fixed mask")
    caches = (x.unflatten(2, (key_heads, -1)) for x in (key, value))
    lengths = [0, *actual_seq_lengths], actual_seq_lengths_kv
    return stand_ins.paged(query, *caches, block_table, *lengths, scale, whole=True), torch.zeros(1)
# fmt: on


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slots, *, cache_mode="PA_NZ"):
    require(cache_mode in (None, "Norm"), "this mode needs caches in the NZ format")
    require(slots.dtype in (torch.int32, torch.int64), "the slots must be integers")
    for new, cache in ((key, key_cache), (value, value_cache)):
        require(new.is_contiguous() and cache.is_contiguous(), "tensors must be contiguous")
        require(new.shape == (len(slots), *cache.shape[2:]), "unsupported shape")
        cache.flatten(0, 1)[slots] = new


def npu_rms_norm(input, gamma, epsilon=1e-6):
    require(input.dtype == gamma.dtype in DTYPES, "gamma must have the input's dtype")
    require(2 <= input.ndim <= 8 and gamma.shape == input.shape[-1:], "unsupported shape")
    inverse = (input.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (input * inverse * gamma).to(input.dtype), inverse


def npu_rotary_mul(input, r1, r2, rotary_mode="half"):
    batch, length, heads, dim = input.shape
    require(input.dtype == r1.dtype == r2.dtype in DTYPES, "the tables must have the input's dtype")
    require(dim < 896 and dim % 2 == 0 and max(batch, heads) < 1000, "unsupported shape")
    shared, x = (1, length, 1, dim), input.float()
    if rotary_mode == "half":
        shapes = [shared, (batch, length, 1, dim), input.shape]
        turned = torch.cat([-x[..., dim // 2 :], x[..., : dim // 2]], -1)
    else:
        require(rotary_mode == "interleave" and batch * heads < 1000, "unsupported mode")
        shapes, turned = [shared], torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    require(r1.shape == r2.shape and r1.shape in shapes, "unsupported table shape")
    return (x * r1 + turned * r2).to(input.dtype)


def npu_swiglu(input, dim=-1):
    require(input.dtype in DTYPES, "unsupported dtype")
    first, second = input.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(input.dtype)


def npu_dynamic_quant(input):
    require(input.dtype in stand_ins.HALF and input.ndim > 1, "unsupported input")
    scale = input.float().abs().amax(-1) / 127
    return (input / scale[..., None]).round().to(torch.int8), scale


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=None):
    require(x1.dtype == x2.dtype == torch.int8 and x1.numel(), "it multiplies int8 by int8")
    require(max(x1.shape[-1], x2.shape[-1]) <= 65535, "a last dimension is too large")
    for scales, length in ((scale, x2.shape[1]), (pertoken_scale, len(x1))):
        require((scales.dtype, scales.shape) == (torch.float32, (length,)), "unsupported scales")
    require(output_dtype in SCALAR_TYPES, "without a dtype, the output is int8")
    output = (x1.double() @ x2.double()) * scale * pertoken_scale[:, None]
    if bias is not None:
        require(bias.dtype in (torch.bfloat16, torch.float32), "unsupported bias")
        output += bias
    return output.to(SCALAR_TYPES[output_dtype])


@contextmanager
def stand_in(architecture="Ascend910B3"):
    # Both look for torch_npu when they are imported, and would then drive a real device.
    import diffusers.utils  # noqa: F401
    from transformers.utils import is_torch_npu_available

    from omni_npu.platform import NpuPlatform

    is_torch_npu_available()
    with torch.library._scoped_library("npu_stand_in", "DEF") as library:
        operators = {}
        for schema in SCHEMAS:
            name = library.define(schema)
            stand_ins.implement(library, name, globals()[name])
            operators[name] = getattr(torch.ops.npu_stand_in, name)
        with stand_ins.installed(torch_npu=operators):
            yield stand_ins.platform(NpuPlatform, architecture)

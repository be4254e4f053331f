// The Python module. It takes DLPack capsules and never links libtorch, so one build serves every torch.
#include <algorithm>
#include <limits>

#include "attention_bfloat16.h"
#include "binding.h"
#include "memory.h"

namespace omni {

static const std::vector<Kernels>& available() {
  static const std::vector<Kernels> kernels = supported_kernels();
  return kernels;
}

const Kernels& find_kernels(const std::string& isa, int threads) {
  require_threads(threads);
  for (const Kernels& kernels : available())
    if (isa == kernels.name) return kernels;
  throw py::value_error("this processor cannot run '" + isa + "'");
}

namespace {

// Images are video without this axis: [batch, channels, frames, height, width].
constexpr int kFrames = 2;

Video video(const Array<float>& array) {
  array.check(array.dense({1}), "must have adjacent channels");
  return {array.data(),    array.size(2),   array.stride(0),
          array.stride(2), array.stride(3), array.stride(4)};
}

Sequence sequence(const Array<float>& array) {
  array.check(array.dense({3}), "must have an adjacent last dimension");
  return {array.data(), array.stride(0), array.stride(1), array.stride(2)};
}

void convolve(const std::string& isa, int threads, const py::capsule& output_capsule,
              const py::capsule& input_capsule, const py::capsule& weight_capsule, Index stride,
              Index pad_top, Index pad_left, bool upsample, Norm norm, Index groups, float epsilon,
              const Optional& norm_weight, const Optional& norm_bias, bool silu,
              const Optional& history, const Optional& bias, const Optional& sample_bias,
              const Optional& residual, float output_scale) {
  const Kernels& kernels = find_kernels(isa, threads);
  const Array<float> output("output", output_capsule, {kAny, kAny, kAny, kAny, kAny}, kFrames);
  output.check(output.dense({0, 2, 3, 4, 1}), "must be dense, with channels last");
  const Index batch = output.size(0), outs = output.size(1), frames = output.size(2);
  const auto read = [&](const char* name, const py::capsule& capsule,
                        std::initializer_list<Index> shape) {
    return Array<float>(name, capsule, shape, kFrames).apart_from(output);
  };
  const auto per_channel = [&](const char* name, const Optional& capsule, Index rows, Index size) {
    if (!capsule) return PerChannel{};
    const Array<float> array(name, *capsule, {kAny, size}, 0);
    array.check(array.size(0) == 1 || array.size(0) == rows, "needs one row, or one a sample");
    array.check(array.dense({1}), "must have adjacent channels");
    return PerChannel{array.apart_from(output).data(), array.stride(0)};
  };
  const auto input = read("input", input_capsule, {batch, kAny, frames, kAny, kAny});
  const Index ins = input.size(1);
  const auto weight = read("weight", weight_capsule, {outs, ins, kAny, kAny, kAny});

  Convolution call{};
  call.input = video(input);
  call.output = output.data();
  call.batch = batch, call.in_channels = ins, call.out_channels = outs;
  call.height = input.size(3), call.width = input.size(4);
  call.out_height = output.size(3), call.out_width = output.size(4);
  call.weight = weight.data(), call.depth = weight.size(2), call.size = weight.size(3);
  call.weight_channels_last = !weight.dense({0, 1, 2, 3, 4});
  call.stride = stride, call.pad_top = pad_top, call.pad_left = pad_left, call.upsample = upsample;
  call.norm = norm, call.groups = groups, call.epsilon = epsilon, call.silu = silu;
  call.norm_weight = per_channel("norm_weight", norm_weight, batch, ins);
  call.norm_bias = per_channel("norm_bias", norm_bias, batch, ins);
  call.bias = per_channel("bias", bias, 1, outs);
  call.sample_bias = per_channel("sample_bias", sample_bias, batch, outs);
  call.output_scale = output_scale;
  if (history)
    call.history =
        video(read("history", *history, {batch, ins, kAny, call.height, call.width}));
  if (residual)
    call.residual = video(
        read("residual", *residual, {batch, outs, frames, call.out_height, call.out_width}));

  weight.check(!call.weight_channels_last || weight.dense({0, 2, 3, 4, 1}), "must be dense");
  weight.check(call.depth <= 3 && (call.size == 1 || call.size == 3) && weight.size(4) == call.size,
               "must be 1x1 or 3x3, and at most 3 frames deep");
  require(ins <= kMaxChannels, "input has too many channels");
  require(stride == 1 || stride == 2, "stride must be 1 or 2");
  require(pad_top >= 0 && pad_left >= 0 && pad_top < call.size && pad_left < call.size,
          "padding must be less than the filter's size");
  // The padding below and to the right follows from the output's size.
  require((call.out_height - 1) * stride - pad_top < call.height << upsample &&
              (call.out_width - 1) * stride - pad_left < call.width << upsample,
          "output is too large for the input");
  require(norm != Norm::group || (groups > 0 && ins % groups == 0 && frames == 1 && !history),
          "a group norm needs groups that divide the channels, and a single frame");

  py::gil_scoped_release unlocked;
  prefer_huge_pages(output.data(), output.bytes());
  kernels.convolve(call, threads);
}

// Checks what dense and block-sparse attention share. Every query of the result sees every key.
Attention full_attention(const Array<float>& output, const py::capsule& query_capsule,
                         const py::capsule& key_capsule, const py::capsule& value_capsule,
                         float scale, bool bfloat16_pairs) {
  require(!bfloat16_pairs || (can_attend_bfloat16() && scale > 0),
          "pairs of bfloat16 need a processor that multiplies them, and a positive scale");
  output.check(output.dense({0, 1, 2, 3}), "must be dense");
  Attention call{};
  call.output = output.data(), call.scale = scale;
  call.batch = output.size(0), call.queries = output.size(1);
  call.heads = output.size(2), call.value_dim = output.size(3);
  const auto read = [&](const char* name, const py::capsule& capsule,
                        std::initializer_list<Index> shape) {
    return Array<float>(name, capsule, shape).apart_from(output);
  };
  const auto query = read("query", query_capsule, {call.batch, call.queries, call.heads, kAny});
  call.dim = query.size(3);
  const auto key = read("key", key_capsule, {call.batch, kAny, kAny, call.dim});
  call.keys = key.size(1), call.key_heads = key.size(2);
  const auto value =
      read("value", value_capsule, {call.batch, call.keys, call.key_heads, call.value_dim});
  call.query = sequence(query);
  call.key = sequence(key);
  call.value = sequence(value);
  require(call.heads % call.key_heads == 0, "key heads must divide query heads");
  require(call.dim <= kMaxHeadDim && call.value_dim <= kMaxHeadDim, "heads are too large");
  require(call.keys <= std::numeric_limits<std::int32_t>::max(), "there are too many keys");
  return call;
}

void attend(const std::string& isa, int threads, const py::capsule& output_capsule,
            const py::capsule& query_capsule, const py::capsule& key_capsule,
            const py::capsule& value_capsule, const Optional& start, const Optional& stop,
            float scale, bool bfloat16_pairs) {
  const Kernels& kernels = find_kernels(isa, threads);
  const Array<float> output("output", output_capsule, {kAny, kAny, kAny, kAny});
  Attention call =
      full_attention(output, query_capsule, key_capsule, value_capsule, scale, bfloat16_pairs);
  require(start.has_value() == stop.has_value(), "start and stop come together");

  const auto read_bounds = [&](const char* name, const py::capsule& capsule) {
    const Array<std::int32_t> array(name, capsule, {call.batch, call.queries});
    array.check(array.dense({0, 1}), "must be dense");
    array.apart_from(output);
    for (Index i = 0; i < call.batch * call.queries; ++i)
      array.check(array.data()[i] >= 0 && array.data()[i] <= call.keys, "is outside the keys");
    return array.data();
  };
  if (start) call.start = read_bounds("start", *start), call.stop = read_bounds("stop", *stop);

  py::gil_scoped_release unlocked;
  prefer_huge_pages(output.data(), output.bytes());
  (bfloat16_pairs ? attend_bfloat16 : kernels.attend)(call, threads);
}

// An array of block lengths or block numbers, each from `least` to `most`.
const std::int32_t* within(const Array<std::int32_t>& array, Index least, Index most) {
  const std::int32_t *begin = array.data(), *end = begin + array.bytes() / sizeof(std::int32_t);
  const auto is_inside = [&](Index value) { return value >= least && value <= most; };
  array.check(std::all_of(begin, end, is_inside), "has a value that is out of range");
  return begin;
}

// `chosen` is absent if every block is global.
void attend_blocks(const std::string& isa, int threads, const py::capsule& output_capsule,
                   const py::capsule& query, const py::capsule& key, const py::capsule& value,
                   const py::capsule& lengths_capsule, Index global_blocks,
                   const Optional& chosen_capsule, float scale, bool bfloat16_pairs) {
  const Kernels& kernels = find_kernels(isa, threads);
  const Array<float> output("output", output_capsule, {kAny, kAny, kAny, kAny});
  BlockSparseAttention call{};
  const Attention& slots = call.slots =
      full_attention(output, query, key, value, scale, bfloat16_pairs);
  require(slots.keys == slots.queries && slots.key_heads == slots.heads,
          "key must have the query's shape");

  const Array<std::int32_t> lengths("block_lengths", lengths_capsule, {kAny});
  lengths.check(lengths.dense({0}), "must be dense");
  call.blocks = lengths.size(0), call.block_size = slots.queries / call.blocks;
  require(slots.queries % call.blocks == 0, "the slots must be a whole number of blocks");
  call.lengths = within(lengths.apart_from(output), 1, call.block_size);

  call.global_blocks = global_blocks;
  require(global_blocks >= 0 && global_blocks <= call.blocks, "global_blocks is out of range");
  require(chosen_capsule.has_value() == (global_blocks < call.blocks),
          "chosen is for the blocks that are not global");
  if (chosen_capsule) {
    const Array<std::int32_t> chosen("chosen", *chosen_capsule,
                                     {slots.batch, slots.heads, call.blocks - global_blocks, kAny});
    chosen.check(chosen.dense({0, 1, 2, 3}), "must be dense");
    call.choices = chosen.size(3);
    call.chosen = within(chosen.apart_from(output), global_blocks, call.blocks - 1);
  }

  py::gil_scoped_release unlocked;
  prefer_huge_pages(output.data(), output.bytes());
  (bfloat16_pairs ? attend_blocks_bfloat16 : kernels.attend_blocks)(call, threads);
}

}  // namespace
}  // namespace omni

PYBIND11_MODULE(_native, module) {
  using namespace omni;
  using namespace pybind11::literals;
  py::enum_<Norm>(module, "Norm")
      .value("none", Norm::none)
      .value("group", Norm::group)
      .value("rms", Norm::rms);
  py::list names;
  for (const Kernels& kernels : available()) names.append(kernels.name);
  module.attr("INSTRUCTION_SETS") = py::tuple(names);
  module.attr("INTEGER_INSTRUCTION_SETS") = py::tuple(py::cast(integer_instruction_sets()));
  module.attr("ATTENDS_BFLOAT16") = can_attend_bfloat16();
  module.attr("MAX_CHANNELS") = kMaxChannels;
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.attr("SCRATCH_CAP_BYTES") = kScratchCapBytes;
  bind_recordable(module);
  bind_gemm(module);
  bind_linear(module);
  module.def("scratch_bytes", &scratch_bytes);
  module.def("convolve", &convolve, "isa"_a, "threads"_a, "output"_a, "input"_a, "weight"_a,
             "stride"_a = 1, "pad_top"_a = 0, "pad_left"_a = 0, "upsample"_a = false,
             "norm"_a = Norm::none, "groups"_a = 1, "epsilon"_a = 0.0f,
             "norm_weight"_a = py::none(), "norm_bias"_a = py::none(), "silu"_a = false,
             "history"_a = py::none(), "bias"_a = py::none(), "sample_bias"_a = py::none(),
             "residual"_a = py::none(), "output_scale"_a = 1.0f);
  module.def("attend", &attend, "isa"_a, "threads"_a, "output"_a, "query"_a, "key"_a, "value"_a,
             "start"_a = py::none(), "stop"_a = py::none(), "scale"_a = 1.0f,
             "bfloat16_pairs"_a = false);
  module.def("attend_blocks", &attend_blocks, "isa"_a, "threads"_a, "output"_a, "query"_a, "key"_a,
             "value"_a, "block_lengths"_a, "global_blocks"_a, "chosen"_a, "scale"_a = 1.0f,
             "bfloat16_pairs"_a = false);
}

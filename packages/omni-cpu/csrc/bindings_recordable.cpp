// Bindings for the operators of a decoding step. Given a tape, each records its call and returns.
#include "binding.h"

namespace omni {
namespace {

// `lacking` is the axis that the tensor may leave out.
Sequence sequence(const char* name, const py::capsule& capsule, std::initializer_list<Index> shape,
                  int lacking, const Array<float>& output) {
  const Array<float> array(name, capsule, shape, lacking);
  array.check(array.dense({3}), "must have an adjacent last dimension");
  return {array.apart_from(output).data(), array.stride(0), array.stride(1), array.stride(2)};
}

void rms_norm(const std::string& isa, int threads, Tape* tape, const py::capsule& output_capsule,
              const py::capsule& input, const Optional& weight, float epsilon) {
  const auto kernel = find_kernels(isa, threads).rms_norm;
  const auto output = matrix_output(output_capsule);
  const Index width = output.size(1);
  const RmsNorm call{rows("input", input, width, output), vector("weight", weight, width, output),
                     output.data(), output.size(0), width, epsilon};
  run(tape, output, [=] { kernel(call, threads); });
}

void swiglu(const std::string& isa, int threads, Tape* tape, const py::capsule& output_capsule,
            const py::capsule& input, const py::capsule& gate) {
  const auto kernel = find_kernels(isa, threads).swiglu;
  const auto output = matrix_output(output_capsule);
  const Index width = output.size(1);
  const SwiGlu call{rows("input", input, width, output), rows("gate", gate, width, output),
                    output.data(), output.size(0), width};
  run(tape, output, [=] { kernel(call, threads); });
}

void rope(const std::string& isa, int threads, Tape* tape, const py::capsule& output_capsule,
          const py::capsule& input, const py::capsule& cos, const py::capsule& sin, Index rotated,
          bool interleaved, std::optional<float> epsilon, const Optional& weight) {
  const auto kernel = find_kernels(isa, threads).rope;
  const Array<float> output("output", output_capsule, {kAny, kAny, kAny, kAny});
  output.check(output.dense({0, 1, 2, 3}), "must be dense");
  Rope call{};
  call.output = output.data(), call.batch = output.size(0), call.tokens = output.size(1);
  call.heads = output.size(2), call.dim = output.size(3), call.rotated = rotated;
  require(rotated > 0 && rotated % 2 == 0 && rotated <= call.dim, "the tables do not fit a head");
  call.input =
      sequence("input", input, {call.batch, call.tokens, call.heads, call.dim}, kNoAxis, output);
  call.cos = sequence("cos", cos, {call.batch, call.tokens, 1, rotated}, 2, output);
  call.sin = sequence("sin", sin, {call.batch, call.tokens, 1, rotated}, 2, output);
  call.interleaved = interleaved, call.norm = epsilon.has_value();
  call.epsilon = epsilon.value_or(0), call.weight = vector("weight", weight, call.dim, output);
  run(tape, output, [=] { kernel(call, threads); });
}

// Run with each call, since the tables change between replays.
void check_tables(const PagedAttention& call, Index sequences, Index blocks) {
  for (Index token = 0; token < call.tokens; ++token) {
    const Index sequence = call.sequences[token], position = call.positions[token];
    require(sequence >= 0 && sequence < sequences, "a token's sequence is outside the table");
    require(position >= 0 && position / kBlockTokens < call.table_width,
            "a token's position is outside the table");
    for (Index i = 0; i <= position / kBlockTokens; ++i) {
      const Index block = call.blocks[sequence * call.table_width + i];
      require(block >= 0 && block < blocks, "a block is outside the cache");
    }
  }
}

// `Item` is the type of the caches: float, or the bits of float16.
template <class Item>
void attend_paged(const std::string& isa, int threads, Tape* tape,
                  const py::capsule& output_capsule, const py::capsule& query,
                  const Optional& key, const Optional& value, const py::capsule& key_capsule,
                  const py::capsule& value_capsule, const py::capsule& block_capsule,
                  const py::capsule& sequence_capsule, const py::capsule& position_capsule,
                  float scale, Index window) {
  const auto kernel = find_kernels(isa, threads).attend_paged;
  const Array<float> output("output", output_capsule, {1, kAny, kAny, kAny}, 0);
  PagedAttention call{};
  call.output = output.data(), call.scale = scale, call.window = window;
  call.tokens = output.size(1), call.heads = output.size(2), call.dim = output.size(3);
  const Array<Item> keys("key_cache", key_capsule, {kAny, kAny, call.dim, kBlockTokens});
  call.key_heads = keys.size(1);
  const Array<Item> values("value_cache", value_capsule,
                           {keys.size(0), call.key_heads, kBlockTokens, call.dim});
  output.check(output.dense({0, 1, 2, 3}), "must be dense");
  for (const Array<Item>* array : {&keys, &values})
    array->check(array->dense({0, 1, 2, 3}), "must be dense");
  call.is_cache_float16 = sizeof(Item) == 2;
  require(!key || !call.is_cache_float16, "a cache of float16 is only read");
  call.key_cache = keys.apart_from(output).data();
  call.value_cache = values.apart_from(output).apart_from(keys).data();
  require(call.heads % call.key_heads == 0, "key heads must divide query heads");
  require(call.dim % 16 == 0 && window >= 0, "heads must be multiples of 16, in a window from 0");
  call.query = sequence("query", query, {1, call.tokens, call.heads, call.dim}, 0, output);
  require(key.has_value() == value.has_value(), "a key and a value come together");
  if (key) {
    call.key = sequence("key", *key, {1, call.tokens, call.key_heads, call.dim}, 0, output);
    call.value = sequence("value", *value, {1, call.tokens, call.key_heads, call.dim}, 0, output);
  }

  const Array<std::int32_t> table("blocks", block_capsule, {kAny, kAny});
  const Array<std::int32_t> sequences("sequences", sequence_capsule, {1, call.tokens}, 0);
  const Array<std::int32_t> positions("positions", position_capsule, {1, call.tokens}, 0);
  for (const auto* array : {&table, &sequences, &positions})
    array->apart_from(output).apart_from(keys).apart_from(values).check(array->dense({0, 1}),
                                                                        "must be dense");
  call.blocks = table.data(), call.table_width = table.size(1);
  call.sequences = sequences.data(), call.positions = positions.data();
  run(tape, output, [=, count = table.size(0), blocks = keys.size(0)] {
    check_tables(call, count, blocks);
    kernel(call, threads);
  });
}

}  // namespace

void bind_recordable(py::module_& module) {
  py::class_<Tape>(module, "Tape")
      .def(py::init<>())
      .def("replay", &Tape::replay, py::call_guard<py::gil_scoped_release>());
  module.def("rms_norm", &rms_norm).def("swiglu", &swiglu);
  module.def("rope", &rope).def("attend_paged", &attend_paged<float>);
  module.def("attend_paged_float16", &attend_paged<std::int16_t>);
}

}  // namespace omni

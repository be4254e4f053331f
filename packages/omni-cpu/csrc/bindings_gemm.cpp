// Bindings for the linear layers of gemm.h.
#include "binding.h"
#include "gemm.h"

namespace omni::gemm {
namespace {

constexpr Index kLayerArguments = 4;  // weights, scale, group scale and bias

template <class Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw py::value_error("there is no option '" + name + "'");
  return static_cast<Enum>(found - names.begin());
}

const GemmKernels& find_build(const std::string& isa, int threads) {
  require_threads(threads);
  return kernels_for(isa);
}

// Calls `use` with the capsule as an Array of float32, or of bfloat16 if that is its size.
template <class Use>
auto as_reals(const char* name, const py::capsule& capsule, std::initializer_list<Index> shape,
              const Use& use) {
  const bool is_narrow = PyCapsule_IsValid(capsule.ptr(), "dltensor") &&
                         capsule.get_pointer<DlTensor>()->type_bits == 16;
  if (is_narrow) return use(Array<std::uint16_t>(name, capsule, shape, 0));
  return use(Array<float>(name, capsule, shape, 0));
}

Index width_of(const char* name, const py::capsule& capsule) {
  return as_reals(name, capsule, {kAny, kAny}, [](const auto& array) { return array.size(1); });
}

// Reads the tensors of a call, and checks that none overlaps its output.
template <class Output>
class Reader {
 public:
  explicit Reader(const Array<Output>& output) : output_(output), rows_(output.size(0)) {
    output.check(output.dense({0, 1}), "must be dense");
  }

  GemmInput input(const py::capsule& values, const std::string& norm, float epsilon,
                  const Optional& scale, const Optional& shift, Index rotation) const {
    const Index width = width_of("input", values);
    require(width <= kMaxGemmInputs, "input has too many features");
    const bool is_power_of_four =
        rotation == 1 || rotation == 4 || rotation == 16 || rotation == 64 || rotation == 256;
    require(is_power_of_four && width % rotation == 0, "the rotation does not fit the input");
    require(norm != "none" || (!scale && !shift), "a scale or a shift needs a norm");
    return {reals("input", values, rows_, width),
            reals("scale", scale, kAny, width),
            reals("shift", shift, kAny, width),
            rows_,
            width,
            named<RowNorm>(norm, {"none", "rms", "layer"}),
            epsilon,
            rotation};
  }

  // Reads what follows the product, once the call has its layers.
  void read_epilogue(Gemm& call, const std::string& nonlinearity, const Optional& gate,
                     const Optional& residual) const {
    call.nonlinearity =
        named<Nonlinearity>(nonlinearity, {"none", "gelu", "gelu_tanh", "silu", "swiglu"});
    Index width = 0;
    for (const GemmLayer& layer : call.layers) width += layer.outputs;
    if (call.nonlinearity == Nonlinearity::swiglu) {
      require(call.layers.size() == 2 && call.layers[0].outputs == call.layers[1].outputs,
              "SwiGLU needs two layers of one size");
      width /= 2;
    }
    output_.check(output_.size(1) == width, "has a shape that does not match the others");
    call.gate = reals("gate", gate, kAny, width);
    call.residual = reals("residual", residual, rows_, width);
    call.output = output();
  }

  RealMatrix output() const { return {output_.data(), sizeof(Output) == 2, output_.stride(0)}; }

  RealMatrix reals(const char* name, const Optional& capsule, Index rows, Index width) const {
    if (!capsule) return {};
    return as_reals(name, *capsule, {rows, width}, [&](auto array) {
      array.check(array.dense({1}), "must have an adjacent last dimension");
      array.check(rows_ % array.size(0) == 0, "must have rows that divide the input's");
      return RealMatrix{array.apart_from(output_).data(), sizeof *array.data() == 2,
                        array.stride(0), rows_ / array.size(0)};
    });
  }

  // A matrix, or a vector if it has one row.
  template <class Item>
  Array<Item> dense(const char* name, py::handle capsule, Index rows, Index width) const {
    if (!py::isinstance<py::capsule>(capsule))
      throw py::value_error(name + std::string(" is missing"));
    const Array<Item> array(name, capsule.cast<py::capsule>(), {rows, width}, 0);
    array.check(array.dense({0, 1}), "must be dense");
    return array.apart_from(output_);
  }

  // Quantized weights come as int8 or uint8, since not every torch exports FP8.
  GemmLayer layer(const Gemm& call, const py::args& arguments, Index first) const {
    const Index width = call.input.width;
    GemmLayer layer{};
    const auto take_weights = [&](auto item, Index columns) {
      const auto weights = dense<decltype(item)>("weight", arguments[first], kAny, columns);
      layer.weights = weights.data(), layer.outputs = weights.size(0);
    };
    const auto take_group_scale = [&](auto item, Index groups) {
      layer.group_scale =
          dense<decltype(item)>("group_scale", arguments[first + 2], layer.outputs, groups).data();
    };
    switch (call.storage) {
      case Storage::float32: take_weights(float{}, width); break;
      case Storage::bfloat16: take_weights(std::uint16_t{}, width); break;
      case Storage::int8: take_weights(std::int8_t{}, width); break;
      case Storage::fp8: take_weights(std::uint8_t{}, width); break;
      case Storage::grouped_fp8:
        require(call.group >= 1 && call.group <= width, "a group must fit in a row");
        take_weights(std::uint8_t{}, width);
        take_group_scale(float{}, (width + call.group - 1) / call.group);
        break;
      case Storage::nvfp4:
      case Storage::nvfp4_divided:
        require(width % 16 == 0, "NVFP4 needs whole groups of 16");
        take_weights(std::uint8_t{}, width / 2);
        take_group_scale(std::uint8_t{}, width / 16);
    }
    const bool is_float = call.storage == Storage::float32 || call.storage == Storage::bfloat16;
    if (!is_float && call.storage != Storage::grouped_fp8)
      layer.scale = dense<float>("scale", arguments[first + 1], 1, layer.outputs).data();
    layer.bias = reals("bias", arguments[first + 3].cast<Optional>(), 1, layer.outputs);
    return layer;
  }

 private:
  const Array<Output>& output_;
  Index rows_;
};

Index layer_arguments(const py::args& layers) {
  require(!layers.empty() && layers.size() % kLayerArguments == 0, "a layer has four arguments");
  return layers.size();
}

void linear(const std::string& isa, int threads, Tape* tape, const py::capsule& output_capsule,
            const py::capsule& input, const std::string& norm, float epsilon, const Optional& scale,
            const Optional& shift, Index rotation, const std::string& storage, Index group,
            const std::string& nonlinearity, const Optional& gate, const Optional& residual,
            const py::args& layers) {
  const auto kernel = find_build(isa, threads).linear;
  as_reals("output", output_capsule, {kAny, kAny}, [&](const auto& output) {
    const Reader reader(output);
    Gemm call{};
    call.input = reader.input(input, norm, epsilon, scale, shift, rotation);
    call.storage = named<Storage>(
        storage, {"float32", "bfloat16", "int8", "fp8", "grouped_fp8", "nvfp4", "nvfp4_divided"});
    call.group = group;
    require(rotation == 1 || call.storage == Storage::int8, "only int8 weights are rotated");
    for (Index i = 0; i < layer_arguments(layers); i += kLayerArguments)
      call.layers.push_back(reader.layer(call, layers, i));
    reader.read_epilogue(call, nonlinearity, gate, residual);
    run(tape, output, [kernel, call = std::move(call), threads] { kernel(call, threads); });
  });
}

void quantize_input(const std::string& isa, int threads, const py::capsule& output_capsule,
                    const py::capsule& row_scales, const py::capsule& values,
                    const std::string& norm, float epsilon, const Optional& scale,
                    const Optional& shift, Index rotation) {
  const auto kernel = find_build(isa, threads).quantize_input;
  const Array<std::int8_t> output("output", output_capsule, {kAny, kAny});
  const Reader reader(output);
  const GemmInput input = reader.input(values, norm, epsilon, scale, shift, rotation);
  output.check(output.size(1) == input.width, "has a shape that does not match the others");
  float* scales = reader.dense<float>("row_scales", row_scales, 1, input.rows).data();
  run(nullptr, output, [&] { kernel(input, output.data(), scales, threads); });
}

void normalize_input(const std::string& isa, int threads, const py::capsule& output_capsule,
                     const py::capsule& values, const std::string& norm, float epsilon,
                     const Optional& scale, const Optional& shift, Index rotation) {
  const auto kernel = find_build(isa, threads).normalize_input;
  as_reals("output", output_capsule, {kAny, kAny}, [&](const auto& output) {
    const Reader reader(output);
    const GemmInput input = reader.input(values, norm, epsilon, scale, shift, rotation);
    output.check(output.size(1) == input.width, "has a shape that does not match the others");
    require(rotation == 1, "only int8 weights are rotated");
    run(nullptr, output, [&] { kernel(input, reader.output(), threads); });
  });
}

// Each layer has its sums in place of its weights. They are int32 if there are `row_scales`.
void finish_sums(const std::string& isa, int threads, const py::capsule& output_capsule,
                 const Optional& row_scales, const std::string& nonlinearity, const Optional& gate,
                 const Optional& residual, const py::args& layers) {
  const auto kernel = find_build(isa, threads).finish_sums;
  as_reals("output", output_capsule, {kAny, kAny}, [&](const auto& output) {
    const Reader reader(output);
    const Index rows = output.size(0);
    Gemm call{};
    call.storage = row_scales ? Storage::int8 : Storage::float32, call.input.rows = rows;
    std::vector<RealMatrix> sums;
    for (Index i = 0; i < layer_arguments(layers); i += kLayerArguments) {
      GemmLayer layer{};
      if (row_scales) {
        const auto array = reader.template dense<std::int32_t>("sums", layers[i], rows, kAny);
        layer.outputs = array.size(1);
        layer.scale = reader.template dense<float>("scale", layers[i + 1], 1, layer.outputs).data();
        sums.push_back({array.data(), false, array.stride(0)});
      } else {
        const auto capsule = layers[i].cast<py::capsule>();
        layer.outputs = width_of("sums", capsule);
        sums.push_back(reader.reals("sums", capsule, rows, layer.outputs));
      }
      layer.bias = reader.reals("bias", layers[i + 3].cast<Optional>(), 1, layer.outputs);
      call.layers.push_back(layer);
    }
    reader.read_epilogue(call, nonlinearity, gate, residual);
    const float* scales = nullptr;
    if (row_scales)
      scales = reader.template dense<float>("row_scales", *row_scales, 1, rows).data();
    run(nullptr, output, [&] { kernel(call, sums.data(), scales, threads); });
  });
}

}  // namespace
}  // namespace omni::gemm

void omni::bind_gemm(py::module_& module) {
  module.attr("MAX_GEMM_INPUTS") = gemm::kMaxGemmInputs;
#if defined(__x86_64__)
  module.attr("IS_INTEL") = __builtin_cpu_is("intel") != 0;
#else
  module.attr("IS_INTEL") = false;
#endif
  module.def("gemm", &gemm::linear).def("normalize_input", &gemm::normalize_input);
  module.def("quantize_input", &gemm::quantize_input).def("finish_sums", &gemm::finish_sums);
}

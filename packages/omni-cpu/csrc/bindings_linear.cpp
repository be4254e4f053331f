// Bindings for the linear layers of a decoding step, and for the GGUF weights that they read.
#include <tuple>

#include "binding.h"
#include "gguf_weights.h"

namespace omni {
namespace {

// Its memory, its type, whether it is interleaved, its outputs and its inputs.
using MatrixArgument = std::tuple<py::capsule, WeightType, bool, Index, Index>;
using ProjectionArgument = std::tuple<MatrixArgument, Optional>;  // and the bias
// Its epsilon, whether it is centered, its scale and its shift.
using NormArgument = std::tuple<float, bool, Optional, Optional>;

bool is_gguf(WeightType type) { return type >= WeightType::q8_0; }

template <class Item>
const void* dense_matrix(const py::capsule& capsule, Index rows, Index columns,
                         const Array<float>* output) {
  const Array<Item> array("weight", capsule, {rows, columns});
  array.check(array.dense({0, 1}), "must be dense");
  array.check(array.address() % alignof(gguf::Half) == 0, "is not aligned");
  return output ? array.apart_from(*output).data() : array.data();
}

Matrix matrix(const MatrixArgument& argument, const Array<float>* output = nullptr) {
  const auto& [capsule, type, interleaved, outputs, inputs] = argument;
  require(outputs > 0 && inputs > 0, "weight is empty");
  const void* data;
  if (interleaved) {
    const Index panels = (outputs - 1) / gguf::kPanel + 1;
    data = dense_matrix<std::uint8_t>(capsule, panels, gguf::panel_bytes(type, inputs), output);
    require(reinterpret_cast<std::uintptr_t>(data) % sizeof(gguf::Quad) == 0, "weight is not aligned");
  } else if (is_gguf(type)) {
    data = dense_matrix<std::uint8_t>(capsule, outputs, gguf::row_bytes(type, inputs), output);
  } else if (type == WeightType::float16) {
    data = dense_matrix<std::int16_t>(capsule, outputs, inputs, output);
  } else if (type == WeightType::bfloat16) {
    data = dense_matrix<std::uint16_t>(capsule, outputs, inputs, output);
  } else {
    data = dense_matrix<float>(capsule, outputs, inputs, output);
  }
  return {data, type, interleaved, outputs, inputs};
}

BySample by_sample(const char* name, const Optional& capsule, Index width,
                   const Array<float>& output) {
  if (!capsule) return {};
  const Array<float> array(name, *capsule, {kAny, width});
  array.check(array.dense({1}), "must have an adjacent last dimension");
  array.check(output.size(0) % array.size(0) == 0, "must have samples that divide the rows");
  return {{array.apart_from(output).data(), array.stride(0)}, output.size(0) / array.size(0)};
}

void linear(const std::string& isa, int threads, Tape* tape, const py::capsule& output_capsule,
            const py::capsule& input, const std::vector<ProjectionArgument>& projections,
            const std::optional<NormArgument>& norm, Nonlinearity activation, const Optional& gate,
            const Optional& residual) {
  require_threads(threads);
  const auto output = matrix_output(output_capsule);
  Linear call{};
  call.output = output.data(), call.rows = output.size(0), call.outputs = output.size(1);

  require(!projections.empty(), "there is no weight");
  Index outputs = 0;
  for (const auto& [weight_argument, bias] : projections) {
    const Matrix weight = matrix(weight_argument, &output);
    call.projections.push_back({weight, vector("bias", bias, weight.outputs, output)});
    const Matrix& first = call.projections[0].weight;
    require(weight.inputs == first.inputs, "the weights differ in their inputs");
    require(weight.type == first.type || (is_gguf(weight.type) && is_gguf(first.type)),
            "only GGUF weights may differ in their types");
    outputs += weight.outputs;
  }
  const Matrix& first = call.projections[0].weight;
  if (activation == Nonlinearity::swiglu) {
    require(projections.size() == 2 && outputs == 2 * first.outputs, "SwiGLU needs two like weights");
    outputs /= 2;
  }
  output.check(outputs == call.outputs, "has a shape that does not match the others");
  require(first.inputs <= kMaxLinearInputs, "weight has too many inputs");

  call.inputs = first.inputs, call.activation = activation;
  call.input = rows("input", input, call.inputs, output);
  if (norm) {
    const auto& [epsilon, centered, scale, shift] = *norm;
    call.norm = InputNorm{epsilon, centered, by_sample("scale", scale, call.inputs, output),
                          by_sample("shift", shift, call.inputs, output)};
  }
  call.gate = by_sample("gate", gate, call.outputs, output);
  if (residual) call.residual = rows("residual", *residual, call.outputs, output);
  const auto kernel =
      is_gguf(first.type) ? gguf::linear_kernel(isa) : find_kernels(isa, threads).linear;
  if (tape && is_gguf(first.type)) tape->reads[tape->calls.size()] = gguf::panels_read(call);
  run(tape, output, [=] { kernel(call, threads); });
}

void interleave(int threads, const py::capsule& output_capsule, const MatrixArgument& argument) {
  require_threads(threads);
  const Matrix stored = matrix(argument);
  require(!stored.interleaved, "weight is interleaved already");
  const Matrix output = matrix({output_capsule, stored.type, true, stored.outputs, stored.inputs});
  py::gil_scoped_release unlocked;
  gguf::interleave(stored, const_cast<void*>(output.data), threads);
}

void dequantize(int threads, const py::capsule& output_capsule, const MatrixArgument& argument,
                const py::capsule& row_capsule) {
  require_threads(threads);
  const auto output = matrix_output(output_capsule);
  const Matrix weight = matrix(argument, &output);
  require(weight.interleaved, "weight is not interleaved");
  output.check(output.size(1) == weight.inputs, "has a shape that does not match the others");
  const Array<std::int64_t> rows("rows", row_capsule, {output.size(0)});
  rows.apart_from(output).check(rows.dense({0}), "must be dense");
  for (Index i = 0; i < rows.size(0); ++i)
    if (rows.data()[i] < 0 || rows.data()[i] >= weight.outputs)
      throw py::index_error("row " + std::to_string(rows.data()[i]) + " is outside the matrix");
  py::gil_scoped_release unlocked;
  gguf::dequantize(weight, rows.data(), rows.size(0), output.data(), threads);
}

void read_memory(const std::string& isa, int threads, const py::capsule& capsule) {
  const auto kernel = find_kernels(isa, threads).read_memory;
  const Array<std::uint8_t> memory("memory", capsule, {kAny});
  memory.check(memory.dense({0}), "must be dense");
  py::gil_scoped_release unlocked;
  kernel(memory.data(), memory.size(0), threads);
}

}  // namespace

void bind_linear(py::module_& module) {
  py::enum_<WeightType>(module, "WeightType")
      .value("float32", WeightType::float32)
      .value("bfloat16", WeightType::bfloat16)
      .value("float16", WeightType::float16)
      .value("Q8_0", WeightType::q8_0)
      .value("Q4_0", WeightType::q4_0)
      .value("Q4_1", WeightType::q4_1)
      .value("Q5_0", WeightType::q5_0)
      .value("Q5_1", WeightType::q5_1)
      .value("Q4_K", WeightType::q4_k)
      .value("Q5_K", WeightType::q5_k)
      .value("Q6_K", WeightType::q6_k);
  py::enum_<Nonlinearity>(module, "Nonlinearity")
      .value("none", Nonlinearity::none)
      .value("gelu", Nonlinearity::gelu)
      .value("gelu_tanh", Nonlinearity::gelu_tanh)
      .value("silu", Nonlinearity::silu)
      .value("swiglu", Nonlinearity::swiglu);
  module.attr("MAX_LINEAR_INPUTS") = kMaxLinearInputs;
  module.attr("PANEL_OUTPUTS") = gguf::kPanel;
  module.def("linear", &linear).def("read_memory", &read_memory);
  module.def("panel_bytes", &gguf::panel_bytes);
  module.def("interleave", &interleave).def("dequantize", &dequantize);
}

}  // namespace omni

// What the files of bindings share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <map>
#include <optional>

#include "buffers.h"
#include "memory.h"
#include "read_ahead.h"
#include "threads.h"

namespace omni {

namespace py = pybind11;
using Optional = std::optional<py::capsule>;

inline void require_threads(int threads) {
  require(threads >= 1 && threads <= 4096, "threads must be from 1 to 4096");
}

const Kernels& find_kernels(const std::string& isa, int threads);

// It holds addresses: Python keeps their memory alive.
struct Tape {
  std::vector<std::function<void()>> calls;
  std::map<std::size_t, Reads> reads;  // by the index of each call that says what it reads

  void replay(int threads) const {
    require_threads(threads);
    with_threads_ready(threads, [&] {
      auto next = reads.begin();
      for (std::size_t i = 0; i < calls.size(); ++i) {
        if (next != reads.end() && next->first == i) ++next;
        expect_reads(next != reads.end() ? &next->second : nullptr);
        calls[i]();
      }
    });
  }
};

// Does the work now, or records it if there is a tape.
template <class Item, class Work>
void run(Tape* tape, const Array<Item>& output, const Work& work) {
  if (tape) return tape->calls.push_back(work);
  py::gil_scoped_release unlocked;
  prefer_huge_pages(output.data(), output.bytes());
  work();
}

inline Array<float> matrix_output(const py::capsule& capsule) {
  const Array<float> output("output", capsule, {kAny, kAny});
  output.check(output.dense({0, 1}), "must be dense");
  return output;
}

inline Rows rows(const char* name, const py::capsule& capsule, Index width,
                 const Array<float>& output) {
  const Array<float> array(name, capsule, {output.size(0), width});
  array.check(array.dense({1}), "must have an adjacent last dimension");
  return {array.apart_from(output).data(), array.stride(0)};
}

inline const float* vector(const char* name, const Optional& capsule, Index size,
                           const Array<float>& output) {
  if (!capsule) return nullptr;
  const Array<float> array(name, *capsule, {size});
  array.check(array.dense({0}), "must be dense");
  return array.apart_from(output).data();
}

// Adds the operators that a tape can record, and the tape.
void bind_recordable(py::module_& module);

// Adds the linear layers of a decoding step, and what prepares GGUF weights for them.
void bind_linear(py::module_& module);

// Adds the linear layers of gemm.h.
void bind_gemm(py::module_& module);

}  // namespace omni

// What the files of bindings share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <optional>

#include "buffers.h"
#include "memory.h"

namespace omni {

namespace py = pybind11;
using Optional = std::optional<py::capsule>;

const Kernels& find_kernels(const std::string& isa, int threads);

// It holds addresses: Python keeps their memory alive.
struct Tape {
  std::vector<std::function<void()>> calls;

  void replay() const {
    for (const auto& call : calls) call();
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

// Adds the operators that a tape can record, and the tape.
void bind_recordable(py::module_& module);

// Adds the linear layers of gemm.h.
void bind_gemm(py::module_& module);

}  // namespace omni

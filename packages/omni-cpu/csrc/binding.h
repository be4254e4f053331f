// What the files of bindings share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "buffers.h"

namespace omni {

namespace py = pybind11;
using Optional = std::optional<py::capsule>;

const Kernels& find_kernels(const std::string& isa, int threads);

// Adds the operators that a tape can record, and the tape.
void bind_recordable(py::module_& module);

}  // namespace omni

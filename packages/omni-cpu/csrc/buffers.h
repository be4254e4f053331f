// Python buffers, checked before a kernel may touch them.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "kernels.h"

namespace omni {

inline void require(bool condition, const char* problem) {
  if (!condition) throw pybind11::value_error(problem);
}

constexpr Index kAny = -1;

template <class Item>
class Array {
 public:
  Array(const char* name, const pybind11::buffer& buffer, std::initializer_list<Index> shape,
        bool writable = false)
      : name_(name), info_(buffer.request(writable)) {
    check(info_.item_type_is_equivalent_to<Item>(), "has the wrong element type");
    check(info_.ndim == Index(shape.size()), "has the wrong number of dimensions");
    check(address() % sizeof(Item) == 0, "is not aligned");
    int axis = 0;
    for (const Index wanted : shape) {
      check(size(axis) > 0, "is empty");
      check(wanted == kAny || size(axis) == wanted, "has a shape that does not match the others");
      check(size(axis) == 1 || (info_.strides[axis] >= 0 && info_.strides[axis] % sizeof(Item) == 0),
            "has a negative or unaligned stride");
      ++axis;
    }
  }

  Item* data() const { return static_cast<Item*>(info_.ptr); }
  Index size(int axis) const { return info_.shape[axis]; }
  Index stride(int axis) const { return size(axis) == 1 ? 0 : info_.strides[axis] / sizeof(Item); }

  Index bytes() const {
    Index last = 0;
    for (int axis = 0; axis < info_.ndim; ++axis) last += (size(axis) - 1) * stride(axis);
    return (last + 1) * sizeof(Item);
  }

  // Whether the items lie without gaps, with the axes from slowest to fastest as given.
  bool dense(std::initializer_list<int> order) const {
    Index expected = 1;
    for (auto axis = std::rbegin(order); axis != std::rend(order); ++axis) {
      if (size(*axis) > 1 && stride(*axis) != expected) return false;
      expected *= size(*axis);
    }
    return true;
  }

  void check(bool condition, const char* problem) const {
    if (!condition) throw pybind11::value_error(std::string(name_) + " " + problem);
  }

  void check_apart_from(const Array<float>& output) const {
    check(address() + bytes() <= output.address() || output.address() + output.bytes() <= address(),
          "overlaps the output");
  }

  std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(info_.ptr); }

 private:
  const char* name_;
  pybind11::buffer_info info_;
};

}  // namespace omni

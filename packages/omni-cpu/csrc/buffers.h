// Tensors from Python, as DLPack capsules, checked before a kernel may touch them.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <iterator>
#include <string>

#include "kernels.h"

namespace omni {

inline void require(bool condition, const char* problem) {
  if (!condition) throw pybind11::value_error(problem);
}

// The head of what a capsule named "dltensor" points to. DLPack fixes this layout.
struct DlTensor {
  char* data;
  std::int32_t device_type, device_id, rank;
  std::uint8_t type_code, type_bits;
  std::uint16_t type_lanes;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

constexpr Index kAny = -1;
constexpr int kNoAxis = -1;

// Borrows the capsule's memory, which Python keeps alive for the length of the call.
template <class Item>
class Array {
 public:
  // The tensor may lack `optional_axis`, which then has size one.
  Array(const char* name, const pybind11::capsule& capsule, std::initializer_list<Index> shape,
        int optional_axis = kNoAxis)
      : name_(name), rank_(shape.size()) {
    check(PyCapsule_IsValid(capsule.ptr(), "dltensor"), "is not an unused DLPack capsule");
    const DlTensor& tensor = *capsule.get_pointer<DlTensor>();
    constexpr int kHost = 1, kPinnedHost = 3, kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4;
    constexpr int kTypeCode = std::is_floating_point_v<Item>        ? kFloat
                              : std::is_same_v<Item, std::uint16_t> ? kBfloat
                              : std::is_unsigned_v<Item>            ? kUnsigned
                                                                    : kInt;
    check(tensor.device_type == kHost || tensor.device_type == kPinnedHost, "is not on the CPU");
    check(tensor.type_code == kTypeCode && tensor.type_bits == 8 * sizeof(Item) &&
              tensor.type_lanes == 1,
          "has the wrong element type");
    const bool short_one = optional_axis != kNoAxis && tensor.rank == rank_ - 1;
    check(short_one || tensor.rank == rank_, "has the wrong number of dimensions");
    Index dense_stride = 1;
    for (int axis = rank_ - 1, own = tensor.rank - 1; axis >= 0; --axis) {
      sizes_[axis] = 1, strides_[axis] = 0;
      if (!short_one || axis != optional_axis) {
        sizes_[axis] = tensor.shape[own];
        if (size(axis) > 1) strides_[axis] = tensor.strides ? tensor.strides[own] : dense_stride;
        dense_stride *= tensor.shape[own--];
      }
      const Index wanted = shape.begin()[axis];
      check(size(axis) > 0, "is empty");
      check(wanted == kAny || size(axis) == wanted, "has a shape that does not match the others");
      check(stride(axis) >= 0, "has a negative stride");
    }
    check(tensor.data != nullptr, "has no memory");
    data_ = reinterpret_cast<Item*>(tensor.data + tensor.byte_offset);
    check(address() % sizeof(Item) == 0, "is not aligned");
  }

  Item* data() const { return data_; }
  Index size(int axis) const { return sizes_[axis]; }
  Index stride(int axis) const { return strides_[axis]; }
  std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(data_); }

  Index bytes() const {
    Index last = 0;
    for (int axis = 0; axis < rank_; ++axis) last += (size(axis) - 1) * stride(axis);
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

  template <class Other>
  const Array& apart_from(const Array<Other>& output) const {
    check(address() + bytes() <= output.address() || output.address() + output.bytes() <= address(),
          "overlaps the output");
    return *this;
  }

 private:
  const char* name_;
  int rank_;
  Item* data_;
  Index sizes_[5], strides_[5];
};

}  // namespace omni

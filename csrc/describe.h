// Reads an operator's arguments in one go. Asking each tensor in Python takes longer than a small
// kernel does to run.
//
// It uses DLPack's C exchange API, which torch offers, so that nothing here links to libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

namespace qnorm {

using Numbers = std::vector<int64_t>;

// These two have the layouts of DLTensor and DLPackExchangeAPI in version 1 of dlpack.h.
struct TensorView {
  char* data;
  int32_t device_type, device_index, dimensions;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  const Exchange* earlier;
  void* unused[3];
  int (*view_of)(void* tensor, TensorView* view);
};

inline const Exchange& exchange_in(const pybind11::capsule& capsule) {
  const Exchange* exchange = capsule.get_pointer<Exchange>();
  while (exchange && exchange->major != 1) exchange = exchange->earlier;
  if (!exchange || !exchange->view_of) {
    throw std::runtime_error("this torch does not offer version 1 of DLPack's exchange API");
  }
  return *exchange;
}

// All that a check depends on: the place, dtype and shape, and how the memory lies.
inline void add_layout(Numbers& layout, const TensorView& view, int64_t address,
                       int64_t first_use) {
  bool is_contiguous = true;
  for (int64_t axis = view.dimensions - 1, stride = 1; axis >= 0; stride *= view.shape[axis--]) {
    is_contiguous &= view.shape[axis] == 1 || view.strides[axis] == stride;
  }
  const bool is_aligned = address % ((view.bits + 7) / 8) == 0;
  layout.insert(layout.end(), {view.device_type, view.device_index, view.type_code, view.bits,
                               is_contiguous, is_aligned, first_use, view.dimensions});
  layout.insert(layout.end(), view.shape, view.shape + view.dimensions);
}

inline pybind11::bytes as_bytes(const Numbers& words) {
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

// The arguments' layout, and their words for a kernel. What passes a check once does so again for
// as long as its layout is the same.
inline pybind11::tuple describe(const pybind11::capsule& capsule,
                                const pybind11::tuple& arguments) {
  const Exchange& exchange = exchange_in(capsule);
  Numbers layout, words;
  layout.reserve(12 * arguments.size());
  words.reserve(arguments.size());
  for (const pybind11::handle argument : arguments) {
    int64_t word;
    if (PyLong_Check(argument.ptr())) {
      word = argument.cast<int64_t>();
      layout.push_back(-1);
    } else if (PyFloat_Check(argument.ptr())) {
      const double number = PyFloat_AS_DOUBLE(argument.ptr());
      std::memcpy(&word, &number, sizeof word);
      layout.push_back(-2);
    } else {
      TensorView view;
      if (exchange.view_of(argument.ptr(), &view)) throw pybind11::error_already_set();
      word = int64_t(reinterpret_cast<uintptr_t>(view.data) + view.byte_offset);
      add_layout(layout, view, word, std::find(words.begin(), words.end(), word) - words.begin());
    }
    words.push_back(word);
  }
  return pybind11::make_tuple(as_bytes(layout), as_bytes(words));
}

}  // namespace qnorm

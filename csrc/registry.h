// The table of compiled kernels. Each kernel file adds itself, and module.cpp hands them to Python.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>

namespace qnorm {

// Where a kernel runs: `threads` on the CPU, `device` and `stream` on a GPU.
struct Context {
  int threads;
  int device;
  void* stream;
};

// An operator's arguments arrive as the bytes of 64-bit words: its sizes, then the pointers and
// numbers that its struct names in QNORM_ARGUMENTS. Python checks those names against its own.
using Words = std::string_view;

struct Kernel {
  // Not std::function, whose header some nvcc releases cannot compile with their system's g++.
  void (*run)(const Words&, const Context&);
  const char* arguments;
};

inline std::map<std::string, Kernel>& registry() {
  static std::map<std::string, Kernel> kernels;
  return kernels;
}

template <class Op>
Op unpack(const Words& words) {
  if (words.size() != sizeof(Op)) {
    throw std::runtime_error("the kernels are of another version: reinstall qnorm_cuda");
  }
  Op op;
  std::memcpy(&op, words.data(), sizeof(Op));
  op.fill_arguments([&](auto&... fields) {
    const char* word = words.data() + words.size() - sizeof...(fields) * sizeof(int64_t);
    ((std::memcpy(&fields, word, sizeof(int64_t)), word += sizeof(int64_t)), ...);
  });
  return op;
}

template <class Op>
Op operator_of(void (*)(const Op&, const Context&));

template <auto run>
bool add_kernel(const std::string& name) {
  using Op = decltype(operator_of(run));
  registry()[name] = {
      [](const Words& words, const Context& context) { run(unpack<Op>(words), context); },
      Op::kArguments};
  return true;
}

}  // namespace qnorm

#define QNORM_REGISTER(device, name)                                                             \
  static const bool name##_registered = add_kernel<name<float>>(#device "." #name ".float32") && \
                                        add_kernel<name<double>>(#device "." #name ".float64")

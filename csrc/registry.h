// The table of compiled kernels. Each kernel file adds itself, and module.cpp hands them to Python.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace qnorm {

// Where a kernel runs: `threads` on the CPU, `device` and `stream` on a GPU.
struct Context {
  int threads;
  int device;
  void* stream;
};

// An operator's arguments arrive as 64-bit words: its sizes, then the pointers and integers of its
// Python signature in order. The operator's struct in math/ lists the same fields.
using Words = std::vector<int64_t>;
// Not std::function, whose header some nvcc releases cannot compile with their system's g++.
using Kernel = void (*)(const Words&, const Context&);

inline std::map<std::string, Kernel>& registry() {
  static std::map<std::string, Kernel> kernels;
  return kernels;
}

template <class Op>
void unpack_and_run(void (*run)(const Op&, const Context&), const Words& words,
                    const Context& context) {
  if (words.size() * sizeof(int64_t) != sizeof(Op)) {
    throw std::runtime_error("the kernels are of another version: reinstall qnorm_cuda");
  }
  Op op;
  std::memcpy(&op, words.data(), sizeof(Op));
  run(op, context);
}

template <auto run>
bool add_kernel(const std::string& name) {
  registry()[name] = [](const Words& words, const Context& context) {
    unpack_and_run(run, words, context);
  };
  return true;
}

}  // namespace qnorm

#define QNORM_REGISTER(device, name)                                                             \
  static const bool name##_registered = add_kernel<name<float>>(#device "." #name ".float32") && \
                                        add_kernel<name<double>>(#device "." #name ".float64")

// Stands in for the CUDA runtime, so that a host compiler can run the unchanged .cu files.
// Blocks run one at a time, and each CUDA thread is a fiber: see emulator.cpp.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __host__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

struct alignas(16) float4 {
  float x, y, z, w;
};

inline void __stwb(float4* address, float4 value) { *address = value; }

inline float __fdividef(float a, float b) { return a * (1 / b); }

struct alignas(16) double2 {
  double x, y;
};

// As in CUDA, these are exact at multiples of a half.
template <class T>
T sinpi(T x) {
  const double whole = std::round(x);
  return T(std::sin(M_PI * (x - whole)) * (std::fmod(whole, 2) ? -1 : 1));
}

template <class T>
T cospi(T x) {
  return T(sinpi(0.5 - x));
}

using cudaStream_t = void*;
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;

extern dim3 threadIdx, blockIdx;

namespace emulator {
cudaError_t run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
uint64_t exchange_in_warp(uint64_t bits, int lane_mask);
}  // namespace emulator

void __syncthreads();

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = emulator::exchange_in_warp(bits, lane_mask);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

template <class Op>
void call_kernel(void (*kernel)(Op), void** arguments) {
  kernel(*static_cast<Op*>(arguments[0]));
}

// As the oldest supported CUDA declares it.
template <class T>
cudaError_t cudaLaunchKernel(const T* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t) {
  return emulator::run_grid(grid.x, block.x, [&] { call_kernel(kernel, arguments); });
}

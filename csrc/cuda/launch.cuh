// Launching, and a thread's share of a tile. Every kernel has blocks of kThreads, takes its
// operator's struct by value, and has no traffic between blocks inside a launch.
#pragma once

#include <cuda_runtime.h>

#include "math/random.h"
#include "registry.h"

#define QNORM_KERNEL __global__ void __launch_bounds__(kThreads)

namespace qnorm::cuda {

constexpr int kThreads = kTileSize / 4;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next launch does not report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <class Op>
void launch(void (*kernel)(Op), int64_t blocks, Op op, const Context& context) {
  if (blocks > INT32_MAX) throw std::runtime_error("too many rows for one launch: split the batch");
  // This module has a CUDA runtime of its own, beside torch's.
  check(cudaSetDevice(context.device));
  void* arguments[] = {&op};
  // CUDA 12.0 takes a `const T*`, from which a function's type cannot be deduced.
  check(cudaLaunchKernel<void(Op)>(kernel, dim3(unsigned(blocks)), dim3(kThreads), arguments, 0,
                                   static_cast<cudaStream_t>(context.stream)));
}

// The four coordinates of a tile that this thread owns. They move 16 bytes at a time, or one by one
// at a ragged end or an odd address. Lanes past the end read as zero and are not written.
struct Slot {
  Tile tile;
  int64_t coordinate, at, box_at;
  int count;

  __device__ explicit Slot(const Shape& shape) : tile(shape.tile(blockIdx.x)) {
    const int offset = 4 * int(threadIdx.x);
    count = clamp(tile.count - offset, 0, 4);
    const int start = count ? offset : 0;
    coordinate = tile.begin + start;
    at = tile.at + start;
    box_at = tile.box_at + start;
  }

  __device__ uint32_t quad() const { return uint32_t(coordinate / 4); }

  template <class T>
  __device__ T sum(const Quad<T>& values) const {
    T total = 0;
    for (int i = 0; i < 4; ++i) total += i < count ? values[i] : T(0);
    return total;
  }

  __device__ bool is_wide(const void* address) const {
    return count == 4 && reinterpret_cast<uintptr_t>(address) % 16 == 0;
  }

  template <class T>
  __device__ Quad<T> load(const T* source) const {
    if (is_wide(source)) {
      if constexpr (sizeof(T) == 4) {
        const float4 all = *reinterpret_cast<const float4*>(source);
        return {{all.x, all.y, all.z, all.w}};
      } else {
        const double2* pairs = reinterpret_cast<const double2*>(source);
        const double2 low = pairs[0], high = pairs[1];
        return {{low.x, low.y, high.x, high.y}};
      }
    }
    Quad<T> values;
    for (int i = 0; i < 4; ++i) values[i] = i < count ? source[i] : T(0);
    return values;
  }

  template <class T>
  __device__ void store(T* destination, const Quad<T>& values) const {
    if (!is_wide(destination)) {
      for (int i = 0; i < 4; ++i) {
        if (i < count) destination[i] = values[i];
      }
    } else if constexpr (sizeof(T) == 4) {
      // nvcc merges a plain assignment with the branch above, into four 4-byte stores.
      __stwb(reinterpret_cast<float4*>(destination), {values[0], values[1], values[2], values[3]});
    } else {
      reinterpret_cast<double2*>(destination)[0] = {values[0], values[1]};
      reinterpret_cast<double2*>(destination)[1] = {values[2], values[3]};
    }
  }
};

}  // namespace qnorm::cuda

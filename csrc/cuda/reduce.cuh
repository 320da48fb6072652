// Reductions over a block, in a fixed order so that a run repeats bit for bit. Every thread must
// call them, and every thread gets the result.
#pragma once

#include "cuda/launch.cuh"

namespace qnorm::cuda {

constexpr int kWarpSize = 32;

template <class T, class Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[kThreads / kWarpSize];
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xFFFFFFFFu, value, distance));
  }
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  T total = of_warp[0];
  for (int warp = 1; warp < kThreads / kWarpSize; ++warp) total = combine(total, of_warp[warp]);
  __syncthreads();  // the next reduction writes of_warp again
  return total;
}

template <class T>
__device__ T block_sum(T value) {
  return block_reduce(value, [](T a, T b) { return a + b; });
}

template <class T>
__device__ T block_max(T value) {
  return block_reduce(value, [](T a, T b) { return larger(a, b); });
}

// Replaces each value by its sum, with one pair of barriers for all.
template <class T, int kCount>
__device__ void block_sums(T (&values)[kCount]) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ T of_warp[kCount][kWarps];
  for (int n = 0; n < kCount; ++n) {
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      values[n] += __shfl_xor_sync(0xFFFFFFFFu, values[n], distance);
    }
    if (threadIdx.x % kWarpSize == 0) of_warp[n][threadIdx.x / kWarpSize] = values[n];
  }
  __syncthreads();
  for (int n = 0; n < kCount; ++n) {
    values[n] = of_warp[n][0];
    for (int warp = 1; warp < kWarps; ++warp) values[n] += of_warp[n][warp];
  }
  __syncthreads();
}

// The sum of what an earlier launch wrote for each tile of a row.
__device__ inline double row_sum(const double* by_tile, const Shape& shape, int64_t row) {
  const int64_t tiles = shape.row_tiles();
  double sum = 0;
  for (int64_t i = threadIdx.x; i < tiles; i += kThreads) sum += by_tile[row * tiles + i];
  return block_sum(sum);
}

// Work that needs a sum over each row halfway through: one launch if a row fits a block, else two.
template <class Op>
void launch_around_row_sum(void (*whole)(Op), void (*before)(Op), void (*after)(Op), const Op& op,
                           const Context& context) {
  if (op.shape.row_tiles() == 1) return launch(whole, op.shape.tiles(), op, context);
  launch(before, op.shape.tiles(), op, context);
  launch(after, op.shape.tiles(), op, context);
}

}  // namespace qnorm::cuda

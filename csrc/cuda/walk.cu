// A Metropolis-Hastings step in the unit cube. With the paper's transform it is the one launch
// between two model calls: a block's first thread steps the chain, and then all of them warp.
#include "math/walk.h"

#include "cuda/gather.cuh"

namespace qnorm::cuda {

template <class T>
QNORM_KERNEL walk_step_kernel(const WalkStep<T> op) {
  const int64_t row = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (row < op.examples * op.draws) op.chains.step(row, row, op.dimensions, true);
}

template <class T>
QNORM_KERNEL spatial_step_kernel(const SpatialStep<T> op) {
  __shared__ double proposal[kParameters];
  const Slot slot(op.out.shape());
  if (threadIdx.x == 0) {
    const double* next = op.step(slot.tile);
    for (int i = 0; i < kParameters; ++i) proposal[i] = next[i];
  }
  __syncthreads();
  gather(SpatialMap<T>(op, proposal), op.out, slot, op.warped, op.images, op.out.pixels());
}

template <class T>
void walk_step(const WalkStep<T>& op, const Context& context) {
  launch(walk_step_kernel<T>, (op.examples * op.draws + kThreads - 1) / kThreads, op, context);
}

template <class T>
void spatial_step(const SpatialStep<T>& op, const Context& context) {
  launch(spatial_step_kernel<T>, op.out.shape().tiles(), op, context);
}

QNORM_REGISTER(cuda, walk_step);
QNORM_REGISTER(cuda, spatial_step);

}  // namespace qnorm::cuda

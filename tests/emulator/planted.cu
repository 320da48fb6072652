// A kernel that reverses kThreads values through shared memory, with a choice of planted faults.
#include "cuda/reduce.cuh"

namespace qnorm::cuda {

enum Fault : int64_t { kNone, kOutOfBounds, kMissingBarrier, kEarlyExit, kMisaligned };

template <class T>
struct Planted {
  T* values;
  Fault fault;
  QNORM_ARGUMENTS(values, fault);
};

template <class T>
QNORM_KERNEL planted_kernel(const Planted<T> op) {
  __shared__ T staged[kThreads];
  staged[threadIdx.x] = op.values[threadIdx.x];
  if (op.fault != kMissingBarrier) __syncthreads();
  op.values[threadIdx.x + (op.fault == kOutOfBounds)] = staged[kThreads - 1 - threadIdx.x];
  if (op.fault == kMisaligned) staged[0] = reinterpret_cast<const float4*>(op.values + 1)->x;
  if (op.fault == kEarlyExit && threadIdx.x == 3) return;
  block_sum(1.0);
}

template <class T>
void planted(const Planted<T>& op, const Context& context) {
  launch(planted_kernel<T>, 1, op, context);
}

QNORM_REGISTER(cuda, planted);

}  // namespace qnorm::cuda

// Keeps each example's worst input so far. A block takes a tile and moves data only on a new
// record.
#include "math/worst.h"

#include "cuda/launch.cuh"

namespace qnorm::cuda {

template <class T>
QNORM_KERNEL keep_worst_kernel(const KeepWorst<T> op) {
  const Slot slot(op.shape());
  const Worst<T> worst = find_worst(op, slot.tile);
  __syncthreads();  // every thread reads the old record before it changes
  if (threadIdx.x == 0) record_worst(op, slot.tile, worst);
  if (worst.row < 0) return;
  slot.store(op.worst_input + slot.at,
             slot.load(op.inputs + worst.row * op.size + slot.coordinate));
}

template <class T>
void keep_worst(const KeepWorst<T>& op, const Context& context) {
  launch(keep_worst_kernel<T>, op.shape().tiles(), op, context);
}

QNORM_REGISTER(cuda, keep_worst);

}  // namespace qnorm::cuda

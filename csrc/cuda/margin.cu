// A classifier's margins and their gradient. A block takes a row of logits.
#include "math/margin.h"

#include "cuda/reduce.cuh"

namespace qnorm::cuda {

template <class T>
QNORM_KERNEL class_margins_kernel(const ClassMargins<T> op) {
  const int64_t row = blockIdx.x, label = op.label_of(row);
  T best = T(-kInfinity);
  int64_t first = 0;
  for (int64_t i = threadIdx.x; i < op.classes; i += kThreads) {
    const T rank = op.rank(row, i, label);
    if (rank > best) best = rank, first = i;
  }
  const bool is_best = best == block_max(best);
  const int64_t leader = int64_t(-block_max(is_best ? -double(first) : -kInfinity));

  const int64_t aim = op.aim_of(row, leader);
  for (int64_t i = threadIdx.x; i < op.classes; i += kThreads) {
    op.slope[row * op.classes + i] = T(i == aim) - T(i == label);
  }
  if (threadIdx.x == 0) op.write_margins(row, leader);
}

template <class T>
void class_margins(const ClassMargins<T>& op, const Context& context) {
  launch(class_margins_kernel<T>, op.rows, op, context);
}

QNORM_REGISTER(cuda, class_margins);

}  // namespace qnorm::cuda

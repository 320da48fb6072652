// The log of the cross-entropy and its gradient. A block takes a row of logits, which is short
// enough to stay in cache for its three reads.
#include "math/cross_entropy.h"

#include "cuda/reduce.cuh"

namespace qnorm::cuda {

template <class T>
QNORM_KERNEL log_cross_entropy_kernel(const LogCrossEntropy<T> op) {
  const int64_t row = blockIdx.x, label = op.labels[row];
  const T* logits = op.logits + row * op.classes;

  T peak = T(-kInfinity);
  for (int64_t i = threadIdx.x; i < op.classes; i += kThreads) {
    if (i != label) peak = larger(logits[i], peak);
  }
  peak = block_max(peak);
  double mass = 0;
  for (int64_t i = threadIdx.x; i < op.classes; i += kThreads) {
    if (i != label) mass += share_of_peak(logits[i], peak);
  }
  mass = block_sum(mass);
  if (threadIdx.x >= op.classes) return;

  const LogLoss<T> loss = log_loss_of_row(op, row, peak, mass);
  const T scale = T(loss.slope / mass);
  T* gradient = op.gradient + row * op.classes;
  for (int64_t i = threadIdx.x; i < op.classes; i += kThreads) {
    gradient[i] = i == label ? -loss.slope : scale * share_of_peak(logits[i], peak);
  }
  if (threadIdx.x == 0) op.log_loss[row] = loss.value;
}

template <class T>
void log_cross_entropy(const LogCrossEntropy<T>& op, const Context& context) {
  launch(log_cross_entropy_kernel<T>, op.rows, op, context);
}

QNORM_REGISTER(cuda, log_cross_entropy);

}  // namespace qnorm::cuda

// The log of the cross-entropy and its gradient, a row of logits a task.
#include "math/cross_entropy.h"

#include "cpu/parallel.h"

namespace qnorm::cpu {

template <class T>
void log_cross_entropy(const LogCrossEntropy<T>& op, const Context& context) {
  const int64_t classes = op.classes;
  parallel_for(op.rows, op.rows * classes, context, [&](int64_t row) {
    const T* logits = op.logits + row * classes;
    const int64_t label = op.labels[row];
    T* gradient = op.gradient + row * classes;

    T peak = T(-kInfinity);
#pragma omp simd reduction(max : peak)
    for (int64_t i = 0; i < classes; ++i) {
      const T logit = logits[i];
      peak = larger(i == label ? T(-kInfinity) : logit, peak);
    }
    double mass = 0;
#pragma omp simd reduction(+ : mass)
    for (int64_t i = 0; i < classes; ++i) {
      const T share = share_of_peak(logits[i], peak);
      gradient[i] = i == label ? T(0) : share;
      mass += gradient[i];
    }

    const LogLoss<T> loss = log_loss_of_row(op, row, peak, mass);
    const T scale = T(loss.slope / mass);
#pragma omp simd
    for (int64_t i = 0; i < classes; ++i) {
      const T rival = gradient[i] * scale;
      gradient[i] = i == label ? -loss.slope : rival;
    }
    op.log_loss[row] = loss.value;
  });
}

QNORM_REGISTER(cpu, log_cross_entropy);

}  // namespace qnorm::cpu

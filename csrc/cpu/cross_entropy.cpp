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

    // The gradient's memory holds the rivals' logits, and then their shares.
    const bool in_range = 0 <= label && label < classes;
    std::copy_n(logits, classes, gradient);
    if (in_range) gradient[label] = T(-kInfinity);
    T peak = T(-kInfinity);
#pragma omp simd reduction(max : peak)
    for (int64_t i = 0; i < classes; ++i) peak = larger(gradient[i], peak);
#pragma omp simd
    for (int64_t i = 0; i < classes; ++i) gradient[i] = share_of_peak(gradient[i], peak);
    if (in_range) gradient[label] = 0;
    double mass = 0;
#pragma omp simd reduction(+ : mass)
    for (int64_t i = 0; i < classes; ++i) mass += gradient[i];

    const LogLoss<T> loss = log_loss_of_row(op, row, peak, mass);
    const T scale = T(loss.slope / mass);
#pragma omp simd
    for (int64_t i = 0; i < classes; ++i) gradient[i] *= scale;
    if (in_range) gradient[label] = -loss.slope;
    op.log_loss[row] = loss.value;
  });
}

QNORM_REGISTER(cpu, log_cross_entropy);

}  // namespace qnorm::cpu

// The log of the cross-entropy. With margin = logsumexp(rival logits) - true logit, the loss is
// softplus(margin), whose log stays accurate long after the loss itself has rounded to zero.
#pragma once

#include "math/scalar.h"

namespace qnorm {

template <class T>
struct LogCrossEntropy {
  int64_t rows, classes;
  const T* logits;
  const int64_t* labels;
  T *log_loss, *gradient;
  QNORM_ARGUMENTS(logits, labels, log_loss, gradient);
};

template <class T>
struct LogLoss {
  T value;
  T slope;  // with respect to the margin
};

// `mass` is the sum of exp(logit - peak) over the rivals. A label out of range gives NaN.
template <class T>
QNORM_INLINE LogLoss<T> log_loss_of_row(const LogCrossEntropy<T>& op, int64_t row, T peak,
                                        double mass) {
  const int64_t label = op.labels[row];
  if (label < 0 || label >= op.classes) return {T(NAN), T(NAN)};
  const double margin = double(peak) - op.logits[row * op.classes + label] + log(mass);
  if (margin < -40) return {T(margin), 1};
  const double loss = larger(margin, 0.0) + std::log1p(exp(-std::fabs(margin)));
  return {T(log(loss)), T(1 / (1 + exp(-margin)) / loss)};
}

}  // namespace qnorm

// The record of each example's largest loss, the input that caused it, and any unusable losses.
#pragma once

#include "math/scalar.h"

namespace qnorm {

constexpr int64_t kSawNan = 1, kSawZero = 2;  // SAW_NAN and SAW_ZERO in qnorm_cuda/ops/worst.py

template <class T>
struct KeepWorst {
  int64_t examples, draws, size;
  const T *inputs, *log_loss;
  T* worst_input;
  T* worst_log_loss;  // a copy for each tile, so that no tile reads what another writes
  int64_t* faults;
  QNORM_ARGUMENTS(inputs, log_loss, worst_input, worst_log_loss, faults);

  QNORM_INLINE Shape shape() const { return {examples, 1, size}; }
};

template <class T>
struct Worst {
  int64_t row;  // -1 when no draw beats the record
  T log_loss;
  int64_t faults;
};

template <class T>
QNORM_INLINE Worst<T> find_worst(const KeepWorst<T>& op, const Tile& tile) {
  Worst<T> worst{-1, op.worst_log_loss[tile.index], 0};
  for (int64_t row = tile.example * op.draws; row < (tile.example + 1) * op.draws; ++row) {
    const T log_loss = op.log_loss[row];
    if (log_loss > worst.log_loss) worst = {row, log_loss, worst.faults};
    if (log_loss != log_loss) worst.faults |= kSawNan;
    if (log_loss == T(-kInfinity)) worst.faults |= kSawZero;
  }
  return worst;
}

template <class T>
QNORM_INLINE void record_worst(const KeepWorst<T>& op, const Tile& tile, const Worst<T>& worst) {
  op.worst_log_loss[tile.index] = worst.log_loss;
  if (tile.begin == 0) op.faults[tile.example] |= worst.faults;
}

}  // namespace qnorm

// The sum of loss^q, held as exp(q * peak) * mass so that no q overflows and chunks can be merged.
#pragma once

#include "math/phases.h"

namespace qnorm {

struct PowerSum {
  double peak, mass;
};

template <class T>
struct QnormAccumulate {
  int64_t examples, samples, powers;
  const T* log_loss;
  const double* q;
  PowerSum *sums, *tile_sums;
  QNORM_ARGUMENTS(log_loss, q, sums, tile_sums);

  QNORM_INLINE Shape shape() const { return {examples, 1, samples}; }
  QNORM_INLINE PowerSum& tile_sum(const Tile& tile, int64_t power) const {
    return tile_sums[(tile.example * powers + power) * shape().row_tiles() +
                     tile.begin / kTileSize];
  }
};

template <class T>
struct JackknifeReplicates {
  int64_t examples, count;
  const T* replicates;
  T* pooled;
  double q;
  QNORM_ARGUMENTS(replicates, pooled, q);
  QNORM_EACH_ROW(examples, 1);

  // The log of the sum of the weights, without one of them.
  QNORM_INLINE double log_sum(const T* own, double peak, int64_t left_out) const {
    LogSum sum;
    for (int64_t i = 0; i < count; ++i) {
      if (i != left_out) sum.add(own[i] == peak ? 0 : q * (own[i] - peak));
    }
    return sum.value();
  }

  QNORM_INLINE void run_row(int64_t row) const {
    const T* own = replicates + row * count;
    double peak = -kInfinity, mean = 0, squares = 0;
    for (int64_t i = 0; i < count; ++i) peak = larger(double(own[i]), peak);
    for (int64_t i = 0; i < count; ++i) mean += log_sum(own, peak, i) / count;
    for (int64_t i = 0; i < count; ++i) {
      const double gap = log_sum(own, peak, i) - mean;
      squares += gap * gap;
    }
    pooled[row] = T(peak + (log_sum(own, peak, -1) - log(double(count))) / q);
    pooled[examples + row] = T(smaller(std::sqrt(squares * (count - 1) / count) / q, kInfinity));
  }
};

// A NaN loss weighs nothing, like a loss of zero.
template <class T>
QNORM_INLINE T nan_to_lowest(T log_loss) {
  return larger(log_loss, T(-kInfinity));
}

QNORM_INLINE double mass_at_peak(PowerSum sum, double peak, double q) {
  return sum.mass * share_of_peak(sum.peak, peak, q);
}

}  // namespace qnorm

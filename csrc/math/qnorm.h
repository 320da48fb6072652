// The sum of loss^q, held as exp(q * peak) * mass so that no q overflows and chunks can be merged.
#pragma once

#include "math/scalar.h"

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
struct QnormBackward {
  int64_t examples, samples, powers;
  T* gradient;
  const T* log_loss;
  const double* q;
  const PowerSum* sums;
  const T* upstream;
  QNORM_ARGUMENTS(gradient, log_loss, q, sums, upstream);

  QNORM_INLINE Shape shape() const { return {examples, 1, samples}; }
};

// A NaN loss weighs nothing, like a loss of zero.
template <class T>
QNORM_INLINE T nan_to_lowest(T log_loss) {
  return larger(log_loss, T(-kInfinity));
}

QNORM_INLINE double mass_at_peak(PowerSum sum, double peak, double q) {
  return sum.mass * share_of_peak(sum.peak, peak, q);
}

// One q's term in the gradient of a sample; `scale` is the upstream gradient over the mass.
template <class T>
QNORM_INLINE T sample_gradient(T log_loss, T peak, T q, T scale) {
  return log_loss > T(-kInfinity) ? scale * share_of_peak(log_loss, peak, q) : T(0);
}

}  // namespace qnorm

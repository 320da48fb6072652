// Warps. Each maps an output pixel to four weighted source pixels, which all channels share.
#pragma once

#include "math/scalar.h"

namespace qnorm {

template <class T>
struct Taps {
  int32_t at[4];  // within one channel, and always in range
  T weight[4];
};

// Two neighbours along one axis.
template <class T>
struct Pair {
  int32_t low, high;
  T low_weight, high_weight;
};

template <class T>
QNORM_INLINE Taps<T> cross(const Pair<T>& y, const Pair<T>& x, int32_t width) {
  return {{y.low * width + x.low, y.low * width + x.high, y.high * width + x.low,
           y.high * width + x.high},
          {y.low_weight * x.low_weight, y.low_weight * x.high_weight, y.high_weight * x.low_weight,
           y.high_weight * x.high_weight}};
}

// Folds x into [0, span] as mirrors at both ends would.
template <class T>
QNORM_INLINE T fold(T x, T span) {
  const T period = 2 * larger(span, T(1e-30));
  const T turns = std::nearbyint(x * (1 / period));  // the division then leaves a pixel loop
  return clamp(std::fabs(x - period * turns), T(0), span);
}

// B images of C channels, each warped K ways.
struct Images {
  int64_t examples, draws, channels, height, width;

  QNORM_INLINE int64_t pixels() const { return height * width; }
  QNORM_INLINE Shape shape() const { return {examples, draws, pixels()}; }
};

}  // namespace qnorm

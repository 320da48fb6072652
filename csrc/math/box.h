// Uniform draws and the projected PGD step in the box [lower, upper].
#pragma once

#include "math/random.h"

namespace qnorm {

template <class T>
struct BoxUniform {
  Shape shape;
  T* position;
  const T *lower, *upper;
  const Counter* counter;
  QNORM_ARGUMENTS(position, lower, upper, counter);
};

template <class T>
struct PgdStep {
  Shape shape;
  int64_t strides;  // one row of them for all the examples, or one for each
  T* position;
  const T *gradient, *lower, *upper, *stride;
  QNORM_ARGUMENTS(position, gradient, lower, upper, stride);

  QNORM_INLINE const T* stride_of(const Tile& tile) const {
    return stride + smaller(tile.example, strides - 1) * shape.size;
  }
};

template <class T>
QNORM_INLINE T point_in_interval(T fraction, T lower, T upper) {
  return smaller(lower + fraction * (upper - lower), upper);
}

// A NaN gradient leaves the coordinate where it is.
template <class T>
QNORM_INLINE T signed_step(T position, T gradient, T lower, T upper, T stride) {
  const T move = gradient > 0 ? stride : gradient < 0 ? -stride : T(0);
  return clamp(position + move, lower, upper);
}

}  // namespace qnorm

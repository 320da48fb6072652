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
};

template <class T>
struct PgdStep {
  Shape shape;
  T* position;
  const T *gradient, *lower, *upper, *stride;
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

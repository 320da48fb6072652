// The attack's step in a box: follow the running mean of the gradients, through a tilt's noise.
#pragma once

#include "math/tilt.h"

namespace qnorm {

// One row of an (S, 3) schedule.
template <class T>
struct Pace {
  T rate, sharpness, noise;

  QNORM_INLINE Pace(const T* schedule, int64_t steps, const Counter& counter) {
    const T* now = schedule + 3 * (uint32_t(counter.step) % uint32_t(steps));
    rate = now[0], sharpness = now[1], noise = now[2];
  }

  QNORM_INLINE T follow(T trend, T gradient, T width) const {
    return trend + rate * (finite_or_zero(gradient) * width - trend);
  }
};

template <class T>
struct AttackStep {
  Shape shape;
  int64_t steps;
  T *trend, *position;
  double *magnitude, *moving;
  const T *gradient, *lower, *upper, *schedule;
  const Counter* counter;
  QNORM_ARGUMENTS(trend, position, magnitude, moving, gradient, lower, upper, schedule, counter);

  QNORM_INLINE Pace<T> pace(const Tile& tile) const { return {schedule, steps, counter[tile.row]}; }
};

// The trend's mean size where it is not 0, so that masked coordinates do not sharpen the rest.
template <class T>
QNORM_INLINE T unit_of_trend(double magnitude, double moving) {
  return larger(T(magnitude / larger(moving, 1.0)), T(1e-30));
}

template <class T>
QNORM_INLINE T attack_draw(T trend_in_units, const Pace<T>& pace, T uniform, T lower, T upper) {
  const Tilt<T> tilt(pace.sharpness * trend_in_units);
  const T mean = tilt.mean_depth(), drawn = tilt.quantile(uniform, 1 - uniform).depth;
  return position_at(mean + pace.noise * (drawn - mean), tilt.a, lower, upper);
}

}  // namespace qnorm

// The tilt: on each coordinate, scaled to u in [-1, 1], a density proportional to exp(a u).
//
// Everything is written in the depth s in [0, 2], the distance from the wall that `a` favours, and
// the rate |a|, so that a steep tilt neither overflows nor cancels.
#pragma once

#include "math/random.h"

// The fields of `Fit` in qnorm_cuda/ops/tilt.py, and their order there.
#define QNORM_FIT_FIELDS             \
  T *tilt, *position, *power, *rate; \
  Counter* counter;                  \
  double *log_density, *step_squares, *tilt_squares, *gain, *divergence
#define QNORM_FIT \
  tilt, position, power, rate, counter, log_density, step_squares, tilt_squares, gain, divergence

namespace qnorm {

template <class T>
struct TiltDraw {
  Shape shape;
  int64_t components;
  T* position;
  const T* tilts;
  const int64_t* component;
  const T *lower, *upper;
  const Counter* counter;
  const int64_t* point;
  int64_t points;
  QNORM_ARGUMENTS(position, tilts, component, lower, upper, counter, point, points);

  QNORM_INLINE const T* tilt_of(const Tile& tile) const {
    const int64_t chosen = clamp(component[tile.row], int64_t(0), components - 1);
    return tilts + (tile.example * components + chosen) * shape.size;
  }
};

// Its tiles run over the tilts, so that each normaliser is found once for all the draws.
template <class T>
struct TiltLogDensity {
  Shape shape;
  int64_t draws;
  const T *tilts, *position, *lower, *upper;
  double* log_density;
  QNORM_ARGUMENTS(tilts, position, lower, upper, log_density);

  QNORM_INLINE const T* draw_of(const Tile& tile, int64_t draw) const {
    return position + (tile.example * draws + draw) * shape.size;
  }
  QNORM_INLINE double& result(const Tile& tile, int64_t draw) const {
    return log_density[(tile.row * draws + draw) * shape.row_tiles() + tile.begin / kTileSize];
  }
};

template <class T>
struct TiltUpdate {
  Shape shape;
  QNORM_FIT_FIELDS;
  const T *gradient, *lower, *upper;
  QNORM_ARGUMENTS(QNORM_FIT, gradient, lower, upper);
};

template <class T>
struct Quantile {
  T depth;
  T slope;  // of the depth, with respect to the probability
};

template <class T>
struct Tilt {
  T a, rate, far, mass;  // `far` is the density at the far wall over that at the near one
  T over_rate, over_mass;

  QNORM_INLINE static T rate_of(T a) { return larger(std::fabs(a), T(1e-12)); }

  QNORM_INLINE explicit Tilt(T a) : Tilt(a, rate_of(a), decay_after(2 * rate_of(a))) {}

  QNORM_INLINE Tilt(T a, T rate, Decay<T> across)
      : a(a), rate(rate), far(across.left), mass(across.lost) {
    const T over_both = quotient(T(1), rate * mass);
    over_rate = over_both * mass, over_mass = over_both * rate;
  }

  QNORM_INLINE T sign() const { return a < 0 ? T(-1) : T(1); }

  // Densities are with respect to the uniform distribution.
  QNORM_INLINE T log_density(T depth) const { return log(2 * rate * over_mass) - rate * depth; }

  // The density at a quantile over that at the near wall. It takes both tails, since whichever is
  // small has the precision.
  QNORM_INLINE Decay<T> decay_at(T below, T above) const {
    return {larger(above + below * far, T(1e-30)), below * mass};
  }

  QNORM_INLINE Quantile<T> quantile(T below, T above) const {
    const Decay<T> decay = decay_at(below, above);
    return {time_of(decay) * over_rate, quotient(mass * over_rate, decay.left)};
  }

  QNORM_INLINE T mean_depth() const {
    const T series = 1 - rate * polynomial(rate * rate, 1. / 3, -1. / 45, 2. / 945);
    const T closed = over_rate - 2 * far * over_mass;
    return rate < T(0.2) ? series : closed;
  }

  QNORM_INLINE T mean() const { return sign() * (1 - mean_depth()); }

  // The density at the far wall over that at a depth.
  QNORM_INLINE T far_over(T depth) const { return exp(rate * (depth - 2)); }

  // The Stein kernel over its mean, the variance, is the weight of a draw's gradient. With it, the
  // fit's fixed point is the best tilt even where the log-loss is not linear. It is damped to
  // weight / (1 + damping * (weight - 1)), so that no step passes its goal.
  QNORM_INLINE T stein_weight(T depth, T damping, T far_over_here) const {
    const T closed = depth - 2 * (far_over_here - far) * over_mass;
    const T kernel = larger(rate < T(0.2) ? T(1.5) * depth * (2 - depth) : closed, T(0));
    const T variance = rate < T(0.2) ? T(1) : over_rate - 4 * rate * far * over_mass * over_mass;
    return quotient(kernel, variance + damping * (kernel - variance));
  }
};

template <class T>
QNORM_INLINE T depth_of(T position, T a, T lower, T upper) {
  const T depth = 2 * (a < 0 ? position - lower : upper - position) / (upper - lower);
  return upper > lower ? depth : T(0);
}

template <class T>
QNORM_INLINE T position_at(T depth, T a, T lower, T upper) {
  const T distance = depth * (upper - lower) / 2;
  return clamp(a < 0 ? lower + distance : upper - distance, lower, upper);
}

template <class T>
QNORM_INLINE T draw_from(const Tilt<T>& tilt, T uniform, T lower, T upper) {
  return position_at(tilt.quantile(uniform, 1 - uniform).depth, tilt.a, lower, upper);
}

// The gradient with respect to u, bounded so that its square is finite.
template <class T>
QNORM_INLINE T scaled_gradient(T gradient, T power, T lower, T upper) {
  return clamp(power * finite_or_zero(gradient) * (upper - lower) / 2, T(-1e15), T(1e15));
}

// One coordinate of a fit: what a draw says of its tilt.
template <class T>
struct FitTerms {
  T u, pull, step, log_density;  // `pull` is the tilt that the gradient alone would choose

  QNORM_INLINE FitTerms(T a, T position, T gradient, T lower, T upper, T power, T rate) {
    const Tilt<T> tilt(a);
    const T depth = depth_of(position, a, lower, upper);
    u = tilt.sign() * (1 - depth);
    pull = scaled_gradient(gradient, power, lower, upper);
    step = (pull - a) * tilt.stein_weight(depth, rate, tilt.far_over(depth));
    log_density = tilt.log_density(depth);
  }

  // What a linear log-loss would gain, times the power, from this draw to the new tilt's mean.
  QNORM_INLINE T gain(const Tilt<T>& next) const { return pull * (next.mean() - u); }
};

// Far from the answer a whole step overshoots, so its RMS may not much exceed the tilt's own.
template <class T>
QNORM_INLINE T capped_rate(T rate, T step_squares, T tilt_squares, T size) {
  const T cap = larger(1 + std::sqrt(quotient(tilt_squares, size)), T(2.5));
  return smaller(cap / std::sqrt(quotient(step_squares, size)), rate);
}

}  // namespace qnorm

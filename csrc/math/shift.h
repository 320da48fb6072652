// One coordinate of a tilted standard normal: a density proportional to exp(tilt z - z^2 / 2).
//
// With a hinge of 1 or -1 the tilt leaves out the negative or the positive z. Everything is
// mirrored so that it is the negative side. The density is then that of N(a, 1) over `mass`, but
// below a hinge that of N(0, 1) times `flat` over `mass`.
#pragma once

#include "math/random.h"

namespace qnorm {

constexpr double kRootTwoPi = 2.5066282746310002;
constexpr double kLeastHingedTilt = -6;  // towards the clamp; a steeper one would underflow

// The z that a standard normal exceeds with a chance of at most 1/2: Hastings's rational guess,
// good to 5e-4, and Newton's method on the log of the tail.
template <class T>
QNORM_INLINE T tail_quantile(T chance) {
  const T wanted = log(larger(chance, T(1e-30))), t = std::sqrt(-2 * wanted);
  const auto refined = [=](T z) {
    const T tail = normal_tail(z);
    return z + (log(tail) - wanted) * tail * exp(z * z / 2) * T(kRootTwoPi);
  };
  const T z = refined(t - polynomial(t, 2.515517, 0.802853, 0.010328) /
                              polynomial(t, 1., 1.432788, 0.189269, 0.001308));
  if constexpr (sizeof(T) == 8) return refined(z);
  return z;
}

// The chances that a standard normal lies below and above z. Whichever is small has the precision.
template <class T>
struct Tails {
  T below, above;

  QNORM_INLINE explicit Tails(T z) {
    const T tail = normal_tail(smaller(std::fabs(z), T(40)));
    below = z < 0 ? tail : 1 - tail;
    above = z < 0 ? 1 - tail : tail;
  }
};

template <class T>
QNORM_INLINE T normal_from(uint32_t bits) {
  const T uniform = to_uniform<T>(bits), z = tail_quantile(smaller(uniform, 1 - uniform));
  return uniform < T(0.5) ? -z : z;
}

template <class T>
QNORM_INLINE bool acts_at(T position, T hinge) {
  return (hinge == 0) | (hinge * position > 0);
}

template <class T>
QNORM_INLINE T allowed_tilt(T tilt, T hinge) {
  return hinge * tilt < T(kLeastHingedTilt) ? hinge * T(kLeastHingedTilt) : tilt;
}

// Of the log-density, before any scaling onto the sphere.
template <class T>
QNORM_INLINE T slope_at(T position, T tilt, T hinge) {
  const T allowed = allowed_tilt(tilt, hinge);
  return acts_at(position, hinge) ? allowed : T(0);
}

template <class T>
struct Shifted {
  T position;
  T slope;  // in the lower tail's chance, over sqrt(2 pi)
};

template <class T>
struct Shift {
  T sign, a, flat, kept, cut, mass;  // `kept` and `cut` are N(a, 1)'s shares either side of a hinge

  QNORM_INLINE Shift(T tilt, T hinge)
      : sign(hinge < 0 ? T(-1) : T(1)), a(sign * allowed_tilt(tilt, hinge)) {
    const Tails<T> tails(a);
    const T height = exp(-a * a / 2);
    flat = hinge == 0 ? T(0) : height;
    kept = hinge == 0 ? T(1) : tails.below;
    cut = hinge == 0 ? T(0) : tails.above;
    mass = kept + flat / 2;
  }

  QNORM_INLINE T tilt() const { return sign * a; }
  QNORM_INLINE T log_normaliser() const { return a * a / 2 + log(mass); }

  // Of a draw, where those that a hinge leaves out count as 0.
  QNORM_INLINE T mean() const { return sign * (a * kept + flat / T(kRootTwoPi)) / mass; }

  QNORM_INLINE Shifted<T> quantile(T below, T above) const {
    // 1 or 0, since GCC does not vectorise this many branches on one condition.
    const T is_flat = T(below * mass < flat / 2), is_shifted = 1 - is_flat;
    const T piece = is_flat * flat + is_shifted, upper = above * mass + is_flat;
    const T lower = below * mass / piece + is_shifted * (cut - flat / 2);
    const T distance = tail_quantile(smaller(lower, upper));
    const T z = distance * std::copysign(T(1), lower - upper);
    return {sign * (z + is_shifted * a), sign * exp(z * z / 2) * mass / piece};
  }

  QNORM_INLINE T draw(uint32_t bits) const {
    const T uniform = to_uniform<T>(bits);
    return quantile(uniform, 1 - uniform).position;
  }
};

}  // namespace qnorm

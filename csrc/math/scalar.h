// Elementary functions for host and device.
//
// A call into libm stops a CPU loop from vectorising, and its vector versions need fast-math. So
// the host's float versions are branch-free series, good to a few ulps. Doubles use the standard
// library, and so does the GPU where that has the function.
#pragma once

#include <cmath>
#include <cstring>

#include "math/tile.h"

namespace qnorm {

constexpr double kPi = 3.14159265358979323846;
constexpr double kInfinity = HUGE_VAL;

// Each of these returns its second argument when the first is NaN.
template <class T>
QNORM_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
QNORM_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
QNORM_INLINE T clamp(T value, T lower, T upper) {
  return smaller(larger(value, lower), upper);
}

template <class T>
QNORM_INLINE T finite_or_zero(T value) {
  return std::fabs(value) < T(kInfinity) ? value : T(0);
}

// c0 + c1 x + c2 x^2 + ...
template <class T, class... Higher>
QNORM_INLINE T polynomial(T x, double c0, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return T(c0);
  } else {
    return T(c0) + x * polynomial(x, higher...);
  }
}

template <class T>
struct Direction {
  T cos, sin;
};

template <class T>
QNORM_INLINE T exp(T x) {
  return std::exp(x);
}

template <class T>
QNORM_INLINE T log(T x) {
  return std::log(x);
}

// A division good to two ulps, which a GPU does in two instructions. |b| must be under 2^126.
template <class T>
QNORM_INLINE T quotient(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) return __fdividef(a, b);
#endif
  return a / b;
}

// exp(-x) and 1 - exp(-x). Each is given, since whichever is small has the precision.
template <class T>
struct Decay {
  T left, lost;
};

// For x >= 0.
template <class T>
QNORM_INLINE Decay<T> decay_after(T x) {
  return {std::exp(-x), -std::expm1(-x)};
}

// The inverse of decay_after, for a positive, normal `left`.
template <class T>
QNORM_INLINE T time_of(Decay<T> decay) {
  return decay.left < T(0.5) ? -std::log(decay.left) : -std::log1p(-decay.lost);
}

// The chance that a standard normal exceeds z >= 0.
template <class T>
QNORM_INLINE T normal_tail(T z) {
  return std::erfc(z * T(M_SQRT1_2)) / 2;
}

// The cosine and sine of 2 pi turns, for |turns| <= 1/2.
template <class T>
QNORM_INLINE Direction<T> direction(T turns) {
#ifdef __CUDA_ARCH__
  return {cospi(2 * turns), sinpi(2 * turns)};
#else
  return {std::cos(T(2 * kPi) * turns), std::sin(T(2 * kPi) * turns)};
#endif
}

template <class To, class From>
QNORM_INLINE To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

// exp(x) as scale * (1 + excess), for |x| <= 88. The scale is a power of two, or 0 below 1e-38.
struct SplitExp {
  float scale, excess;
};

// The polynomials here and in log_near are least-squares fits at Chebyshev nodes.
QNORM_INLINE SplitExp split_exp(float x) {
  // Adding 1.5 * 2^23 rounds to a whole number, which lands in the low bits with its bias of 127.
  constexpr float kShift = 12582912 + 127;
  const float shifted = x * float(M_LOG2E) + kShift, power = shifted - kShift;
  // log 2 in two parts, the first so short that its product is exact.
  const float rest = x - power * 0.693145751953125f - power * float(M_LN2 - 0.693145751953125);
  const float series = polynomial(rest, .5, .16666577, .041666465, .00836317557, .00139336435);
  return {bit_cast<float>(bit_cast<uint32_t>(shifted) << 23), rest + rest * rest * series};
}

template <>
QNORM_INLINE Decay<float> decay_after(float x) {
  const SplitExp split = split_exp(-smaller(x, 88.0f));
  return {split.scale + split.scale * split.excess, 1 - split.scale - split.scale * split.excess};
}

// log(x) for positive, normal, finite x. Near 1 its precision is that of `x_minus_one`.
QNORM_INLINE float log_near(float x, float x_minus_one) {
  const int32_t bits = bit_cast<int32_t>(x);
  const int32_t power = (bits - bit_cast<int32_t>(float(M_SQRT1_2))) >> 23;
  const float mantissa = bit_cast<float>(bits - power * (1 << 23));
  const float s = quotient(power ? mantissa - 1 : x_minus_one, mantissa + 1);
  return float(power) * float(M_LN2) +
         s * polynomial(s * s, 2., .666666852, .399887412, .295813611);
}

template <>
QNORM_INLINE float time_of(Decay<float> decay) {
  return -log_near(decay.left, -decay.lost);
}

#ifndef __CUDACC__

// Results below 1e-38 are flushed to zero, and those above 1e38 are infinite.
template <>
QNORM_INLINE float exp(float x) {
  const SplitExp split = split_exp(x);
  return x < -87.0f ? 0.0f : x > 88.0f ? float(kInfinity) : split.scale * (1 + split.excess);
}

// The polynomial is a least-squares fit of the relative error on 0 <= z <= 14.
template <>
QNORM_INLINE float normal_tail(float z) {
  const float t = 4 / (4 + z);
  return exp(-z * z / 2) * t *
         polynomial(t - 0.6f, 0.223485233, 0.393559947, 0.514055165, 0.474419243, 0.261639752,
                    0.0168434551, -0.0868507633, -0.0355283303, 0.0270910335, 0.0186610607);
}

// For positive, normal, finite x.
template <>
QNORM_INLINE float log(float x) {
  return log_near(x, x - 1);
}

template <>
QNORM_INLINE Direction<float> direction(float turns) {
  const float half = float(kPi) * turns, square = half * half;
  const float sine =
      half * polynomial(square, 1., -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800);
  const float cosine = polynomial(square, 1., -1. / 2, 1. / 24, -1. / 720, 1. / 40320,
                                  -1. / 3628800, 1. / 479001600);
  return {(cosine - sine) * (cosine + sine), 2 * sine * cosine};
}

#endif

// exp(power * (value - peak)) for value <= peak, and 1 at the peak even when that is infinite.
template <class T>
QNORM_INLINE T share_of_peak(T value, T peak, T power = 1) {
  return value == peak ? T(1) : exp(power * (value - peak));
}

// The log of a sum, from the logs of its terms.
struct LogSum {
  double peak = -kInfinity, mass = 0;

  QNORM_INLINE void add(double term) {
    mass = term > peak ? 1 + mass * exp(peak - term) : mass + share_of_peak(term, peak);
    peak = larger(term, peak);
  }
  QNORM_INLINE double value() const { return peak + log(mass); }
};

}  // namespace qnorm

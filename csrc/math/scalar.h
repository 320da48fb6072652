// Elementary functions for host and device.
//
// A call into libm stops a CPU loop from vectorising, and its vector versions need fast-math. So
// the host's float versions are branch-free series, good to a few ulps. Doubles and the GPU use
// the standard library.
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

template <class T>
QNORM_INLINE T expm1(T x) {
  return std::expm1(x);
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

#ifndef __CUDACC__

template <class To, class From>
QNORM_INLINE To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

// Results below 1e-38 are flushed to zero, and those above 1e38 are infinite.
template <>
QNORM_INLINE float exp(float x) {
  // Adding 1.5 * 2^23 rounds to a whole number, which lands in the low bits with its bias of 127.
  constexpr float kShift = 12582912 + 127;
  const float shifted = x * float(M_LOG2E) + kShift, power = shifted - kShift;
  // log 2 in two parts, the first so short that its product is exact.
  const float rest = x - power * 0.693145751953125f - power * float(M_LN2 - 0.693145751953125);
  const float series =
      polynomial(rest, 1., 1., 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040);
  const float result = series * bit_cast<float>(bit_cast<uint32_t>(shifted) << 23);
  return x < -87.0f ? 0.0f : x > 88.0f ? float(kInfinity) : result;
}

template <>
QNORM_INLINE float expm1(float x) {
  const float series =
      x * polynomial(x, 1., 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040);
  const float direct = exp(x) - 1;
  return std::fabs(x) < 0.35f ? series : direct;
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
  const int32_t bits = bit_cast<int32_t>(x);
  const int32_t power = (bits - bit_cast<int32_t>(float(M_SQRT1_2))) >> 23;
  const float mantissa = bit_cast<float>(bits - power * (1 << 23));
  const float s = (mantissa - 1) / (mantissa + 1);
  return float(power) * float(M_LN2) + s * polynomial(s * s, 2., 2. / 3, 2. / 5, 2. / 7, 2. / 9);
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

}  // namespace qnorm

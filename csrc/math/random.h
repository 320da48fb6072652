// Philox4x32-10 (Salmon et al., SC 2011). A draw depends on the seed, the example, the step and the
// coordinate alone, never on threads, chunks or the device.
#pragma once

#include "math/scalar.h"

namespace qnorm {

// One row of a (B, K, 3) int64 tensor.
struct Counter {
  uint64_t seed, example, step;
};

// Four neighbouring coordinates: one Philox call, and one 16-byte load of floats.
template <class T>
struct Quad {
  T lane[4];

  QNORM_INLINE T& operator[](int i) { return lane[i]; }
  QNORM_INLINE const T& operator[](int i) const { return lane[i]; }
};

constexpr int kPhiloxRounds = 10;
constexpr uint32_t kPhiloxTimesA = 0xD2511F53u, kPhiloxTimesC = 0xCD9E8D57u;
constexpr uint32_t kPhiloxPlusLow = 0x9E3779B9u, kPhiloxPlusHigh = 0xBB67AE85u;

QNORM_INLINE Quad<uint32_t> philox(const Counter& counter, uint32_t quad) {
  uint32_t a = quad, b = uint32_t(counter.example);
  uint32_t c = uint32_t(counter.step), d = uint32_t(counter.step >> 32);
  uint32_t key_low = uint32_t(counter.seed), key_high = uint32_t(counter.seed >> 32);
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t first = uint64_t(kPhiloxTimesA) * a, second = uint64_t(kPhiloxTimesC) * c;
    a = uint32_t(second >> 32) ^ b ^ key_low;
    b = uint32_t(second);
    c = uint32_t(first >> 32) ^ d ^ key_high;
    d = uint32_t(first);
    key_low += kPhiloxPlusLow;
    key_high += kPhiloxPlusHigh;
  }
  return {{a, b, c, d}};
}

// The midpoint of one of 2^23 cells: never 0 or 1, and the same number in float and double.
template <class T>
QNORM_INLINE T to_uniform(uint32_t bits) {
  return (T(int32_t(bits >> 9)) + T(0.5)) * T(1.0 / (1 << 23));
}

// Point `point` of a rank-1 lattice of `points`, whose generator and shift come from `bits`. Each
// point is uniform, and when `points` is prime they fall one in each of that many equal cells.
QNORM_INLINE uint32_t on_lattice(uint32_t bits, uint32_t point, uint32_t points) {
  const uint32_t generator = 1 + (((bits & 511) * (points - 1)) >> 9);
  return bits + generator * point * (0xFFFFFFFFu / larger(points, 1u));
}

template <class T>
QNORM_INLINE Quad<T> uniforms(const Counter& counter, uint32_t quad) {
  const Quad<uint32_t> bits = philox(counter, quad);
  return {{to_uniform<T>(bits[0]), to_uniform<T>(bits[1]), to_uniform<T>(bits[2]),
           to_uniform<T>(bits[3])}};
}

// Box-Muller: a random direction, at a random length.
template <class T>
QNORM_INLINE Direction<T> normal_pair(uint32_t length_bits, uint32_t angle_bits) {
  const T length = std::sqrt(-2 * log(to_uniform<T>(length_bits)));
  const Direction<T> unit = direction(to_uniform<T>(angle_bits) - T(0.5));
  return {length * unit.cos, length * unit.sin};
}

template <class T>
QNORM_INLINE Quad<T> normals(const Counter& counter, uint32_t quad) {
  const Quad<uint32_t> bits = philox(counter, quad);
  const Direction<T> one = normal_pair<T>(bits[0], bits[1]), two = normal_pair<T>(bits[2], bits[3]);
  return {{one.cos, one.sin, two.cos, two.sin}};
}

// The Metropolis test. Its uniform comes from a quad that no coordinate has. NaN is rejected.
QNORM_INLINE bool metropolis_accepts(const Counter& counter, double energy_change) {
  return energy_change <= 0 || log(uniforms<float>(counter, 0xFFFFFFFFu)[0]) < -energy_change;
}

}  // namespace qnorm

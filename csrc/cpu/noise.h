// A tile's random numbers: those of math/random.h, made many at a time.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu/parallel.h"
#include "math/random.h"

namespace qnorm::cpu {

#ifdef __x86_64__
// Writes whole groups of 64 words. Compilers spend most of this loop on shuffles; here each word
// stays in the low half of a 64-bit lane, where the multiply reads it and ignores the rest.
__attribute__((target("avx2"))) inline void philox_avx2(const Counter& counter, uint32_t first,
                                                        int quads, uint32_t* words) {
  constexpr int kAbreast = 4;  // vectors, so that one is worked on while another's multiply ends
  const __m256i times_a = _mm256_set1_epi32(kPhiloxTimesA);
  const __m256i times_c = _mm256_set1_epi32(kPhiloxTimesC);
  for (int quad = 0; quad < quads; quad += 4 * kAbreast) {
    __m256i a[kAbreast], b[kAbreast], c[kAbreast], d[kAbreast];
    for (int n = 0; n < kAbreast; ++n) {
      // In this order, unpacking the lanes leaves the quads in theirs.
      a[n] = _mm256_set1_epi64x(first + quad + 4 * n) + _mm256_setr_epi64x(0, 2, 1, 3);
      b[n] = _mm256_set1_epi64x(counter.example), c[n] = _mm256_set1_epi64x(counter.step);
      d[n] = _mm256_set1_epi64x(counter.step >> 32);
    }
    uint32_t key_low = uint32_t(counter.seed), key_high = uint32_t(counter.seed >> 32);
#pragma GCC unroll 10
    for (int round = 0; round < kPhiloxRounds; ++round) {
      for (int n = 0; n < kAbreast; ++n) {
        const __m256i of_a = _mm256_mul_epu32(a[n], times_a),
                      of_c = _mm256_mul_epu32(c[n], times_c);
        a[n] = _mm256_srli_epi64(of_c, 32) ^ (b[n] ^ _mm256_set1_epi32(key_low));
        b[n] = of_c;
        c[n] = _mm256_srli_epi64(of_a, 32) ^ (d[n] ^ _mm256_set1_epi32(key_high));
        d[n] = of_a;
      }
      key_low += kPhiloxPlusLow;
      key_high += kPhiloxPlusHigh;
    }
    for (int n = 0; n < kAbreast; ++n) {
      const __m256i ab = _mm256_blend_epi32(a[n], _mm256_slli_epi64(b[n], 32), 0b10101010);
      const __m256i cd = _mm256_blend_epi32(c[n], _mm256_slli_epi64(d[n], 32), 0b10101010);
      __m256i* out = reinterpret_cast<__m256i*>(words + 4 * quad + 16 * n);
      _mm256_storeu_si256(out, _mm256_unpacklo_epi64(ab, cd));
      _mm256_storeu_si256(out + 1, _mm256_unpackhi_epi64(ab, cd));
    }
  }
}
#endif

struct TileBits {
  uint32_t words[kTileSize];

  TileBits(const Counter counter, const Tile& tile) {
    const uint32_t first = uint32_t(tile.begin / 4);
    const int quads = (tile.count + 3) / 4;
#ifdef __x86_64__
    if (vector_unit() != VectorUnit::kBaseline) {
      philox_avx2(counter, first, quads, words);
      return;
    }
#endif
    for (int quad = 0; quad < quads; ++quad) {
      const Quad<uint32_t> drawn = philox(counter, first + quad);
      for (int lane = 0; lane < 4; ++lane) words[4 * quad + lane] = drawn[lane];
    }
  }

  uint32_t operator[](int i) const { return words[i]; }
};

template <class T>
struct TileNormals {
  T values[kTileSize];

  TileNormals(const Counter counter, const Tile& tile) {
    const TileBits bits(counter, tile);
    for (int pair = 0; pair < (tile.count + 1) / 2; ++pair) {
      const Direction<T> drawn = normal_pair<T>(bits[2 * pair], bits[2 * pair + 1]);
      values[2 * pair] = drawn.cos;
      values[2 * pair + 1] = drawn.sin;
    }
  }

  T operator[](int i) const { return values[i]; }
};

}  // namespace qnorm::cpu

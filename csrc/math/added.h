// Noise that is scaled, added to an input and clamped. A point may have more coordinates than the
// input, which are ignored, or fewer, which count as 0.
#pragma once

#include "math/phases.h"

namespace qnorm {

// How many of a tile's coordinates lie within a row of another size.
QNORM_INLINE int shared_with(const Tile& tile, int64_t size) {
  return int(clamp(size - tile.begin, int64_t(0), int64_t(tile.count)));
}

template <class T>
struct AddNoise {
  Shape shape;
  int64_t parameters;
  T* inputs;
  const T *position, *centre, *scale, *lower, *upper;
  QNORM_ARGUMENTS(inputs, position, centre, scale, lower, upper);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, 0}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int) const {
    const Tile tile = team.tile;
    const int shared = shared_with(tile, parameters);
    const T* noise = position + tile.row * parameters + smaller(tile.begin, parameters);
    const T *x = centre + tile.box_at, *size = scale + tile.box_at;
    const T *low = lower + tile.box_at, *high = upper + tile.box_at;
    T* made = inputs + tile.at;
    team.each(0, shared,
              [=](int i) { made[i] = clamp(x[i] + size[i] * noise[i], low[i], high[i]); });
    team.each(shared, tile.count, [=](int i) { made[i] = clamp(x[i], low[i], high[i]); });
  }
};

template <class T>
struct NoiseGradient {
  Shape shape;
  int64_t coordinates;
  T* pulled;
  const T *position, *gradient, *centre, *scale, *lower, *upper;
  QNORM_ARGUMENTS(pulled, position, gradient, centre, scale, lower, upper);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, 0}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int) const {
    const Tile tile = team.tile;
    const int shared = shared_with(tile, coordinates);
    const int64_t begin = smaller(tile.begin, coordinates), at = tile.example * coordinates + begin;
    const T *noise = position + tile.at, *uphill = gradient + tile.row * coordinates + begin;
    const T *x = centre + at, *size = scale + at, *low = lower + at, *high = upper + at;
    T* result = pulled + tile.at;
    team.each(0, shared, [=](int i) {
      const T input = x[i] + size[i] * noise[i], passed = size[i] * uphill[i];
      result[i] = (input >= low[i]) & (input <= high[i]) & (size[i] != 0) ? passed : T(0);
    });
    team.each(shared, tile.count, [=](int i) { result[i] = 0; });
  }
};

}  // namespace qnorm

// A step of projected ascent where an l2 ball and the box [lower, upper] overlap.
//
// The nearest point there is clamp(centre + s * offset), for the largest s <= 1 that stays in the
// ball. Its squared length is concave in s^2, so Newton's method from 0 never leaves the ball.
#pragma once

#include "math/phases.h"

namespace qnorm {

constexpr int kProjectionRounds = 4;  // PROJECTION_ROUNDS in qnorm_cuda/ops/ball.py

// Phases 1 to kProjectionRounds + 1 of an operator that has moved its `position` in phase 1. Each
// reads one pair of slots and writes the other.
template <class T, class Op, class Team>
QNORM_PHASE void project_to_ball(const Op& op, const Team& team, int phase) {
  const Tile tile = team.tile;
  const int written = 2 * (phase % 2), read = 2 - written;
  const T *x = op.centre + tile.box_at, *size = op.radius + tile.box_at;
  const T *low = op.lower + tile.box_at, *high = op.upper + tile.box_at;
  T* point = op.position + tile.at;
  T shrink = 0;
  if (phase > 1) {
    const double left = larger(1 - team.posted(op.sums, read), 0.0);
    shrink = T(std::sqrt(smaller(left / team.posted(op.sums, read + 1), 1.0)));
  }
  if (phase > kProjectionRounds) {
    return team.each([=](int i) {
      const T offset = point[i] - x[i];
      point[i] = clamp(x[i] + shrink * (size[i] > 0 ? offset : T(0)), low[i], high[i]);
    });
  }
  // The squared length of the coordinates that a wall stops, or that of the others before s.
  const auto square = [=](int i, bool stopped) {
    const T offset = point[i] - x[i], above = high[i] - x[i], below = x[i] - low[i];
    const T room = larger(offset > 0 ? above : below, T(0));
    const T share = (stopped ? room : offset) / size[i];
    return ((shrink * std::fabs(offset) >= room) == stopped) & (size[i] > 0) ? share * share : T(0);
  };
  team.post(op.sums, written, [=](int i) { return square(i, true); });
  team.post(op.sums, written + 1, [=](int i) { return square(i, false); });
}

template <class T>
struct BallStep {
  Shape shape;
  int64_t strides;  // one row of them for all the examples, or one for each
  T* position;
  double* sums;
  const T *gradient, *centre, *radius, *lower, *upper, *stride;
  QNORM_ARGUMENTS(position, sums, gradient, centre, radius, lower, upper, stride);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, kProjectionRounds + 1}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    const Tile tile = team.tile;
    const T *size = radius + tile.box_at, *uphill = gradient + tile.at;
    const T *low = lower + tile.box_at, *high = upper + tile.box_at;
    T* point = position + tile.at;
    // A coordinate that presses on a wall takes no share of the step. In double, since a gradient's
    // square may be too small for a float.
    const auto heading = [=](int i) {
      const T slope = finite_or_zero(uphill[i]), at = point[i], least = low[i], most = high[i];
      return double((slope > 0 ? most - at : at - least) > 0 ? slope : T(0)) * size[i];
    };
    if (phase == 0) return team.post(sums, 0, [=](int i) { return heading(i) * heading(i); });
    if (phase == 1) {
      const double unit = 1 / std::sqrt(larger(team.posted(sums, 0), 1e-300));
      const T* step = stride + smaller(tile.example, strides - 1) * shape.size + tile.begin;
      team.each([=](int i) { point[i] += step[i] * T(heading(i) * unit); });
    }
    project_to_ball<T>(*this, team, phase);
  }
};

}  // namespace qnorm

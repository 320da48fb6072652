// The attack's step: follow the running mean of the gradients, through noise that fades.
#pragma once

#include "math/ball.h"
#include "math/tilt.h"

namespace qnorm {

// The row of an (S, 3) schedule that a counter has reached.
template <class T>
struct Pace {
  T rate, sharpness, noise;

  template <class Op>
  QNORM_INLINE Pace(const Op& op, const Tile& tile) {
    const T* now = op.schedule + 3 * (uint32_t(op.counter[tile.row].step) % uint32_t(op.steps));
    rate = now[0], sharpness = now[1], noise = now[2];
  }
};

// Phase 0. `width(i)` turns a coordinate's gradient into one in units of the region.
template <class T, class Op, class Team, class Width>
QNORM_PHASE void follow_gradient(const Op& op, const Team& team, const Width width) {
  const T *gradient = op.gradient + team.tile.at, rate = Pace<T>(op, team.tile).rate;
  T* momentum = op.momentum + team.tile.at;
  team.each(
      [=](int i) { momentum[i] += rate * (finite_or_zero(gradient[i]) * width(i) - momentum[i]); });
  team.post(op.sums, 0, [=](int i) { return std::fabs(momentum[i]); });
  team.post(op.sums, 1, [=](int i) { return T(momentum[i] != 0); });
}

// The momentum's mean size where it is not 0, so that masked coordinates do not sharpen the rest.
template <class T, class Team>
QNORM_PHASE T unit_of_momentum(const double* sums, const Team& team) {
  return larger(T(team.posted(sums, 0) / larger(team.posted(sums, 1), 1.0)), T(1e-30));
}

template <class T>
struct BoxAttack {
  Shape shape;
  int64_t steps;
  T *momentum, *position;
  double* sums;
  const T *gradient, *lower, *upper, *schedule;
  Counter* counter;
  QNORM_ARGUMENTS(momentum, position, sums, gradient, lower, upper, schedule, counter);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, 2}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    const Tile tile = team.tile;
    const T *low = lower + tile.box_at, *high = upper + tile.box_at, *leaning = momentum + tile.at;
    if (phase == 0) return follow_gradient<T>(*this, team, [=](int i) { return high[i] - low[i]; });
    if (phase == 2) return advance(team, counter);

    const Pace<T> pace(*this, tile);
    const T unit = unit_of_momentum<T>(sums, team);
    const auto bits = team.bits(counter[tile.row]);
    T* point = position + tile.at;
    team.each([=, &bits](int i) {
      const Tilt<T> tilt(pace.sharpness * (leaning[i] / unit));
      const T uniform = to_uniform<T>(bits[i]);
      const T mean = tilt.mean_depth(), drawn = tilt.quantile(uniform, 1 - uniform).depth;
      point[i] = position_at(mean + pace.noise * (drawn - mean), tilt.a, low[i], high[i]);
    });
  }
};

template <class T>
struct BallAttack {
  Shape shape;
  int64_t steps;
  T *momentum, *position;
  double* sums;
  const T *gradient, *centre, *radius, *lower, *upper, *schedule;
  Counter* counter;
  QNORM_ARGUMENTS(momentum, position, sums, gradient, centre, radius, lower, upper, schedule,
                  counter);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, kProjectionRounds + 2}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    const Tile tile = team.tile;
    const T *x = centre + tile.box_at, *size = radius + tile.box_at, *leaning = momentum + tile.at;
    if (phase == 0) return follow_gradient<T>(*this, team, [=](int i) { return size[i]; });
    if (phase == kProjectionRounds + 2) return advance(team, counter);

    if (phase == 1) {
      const Pace<T> pace(*this, tile);
      const T unit = unit_of_momentum<T>(sums, team);
      const auto bits = team.bits(counter[tile.row]);
      T* point = position + tile.at;
      team.each([=, &bits](int i) {
        const T noise = pace.noise * (2 * to_uniform<T>(bits[i]) - 1);
        point[i] = x[i] + size[i] * (pace.sharpness * (leaning[i] / unit) + noise);
      });
    }
    project_to_ball<T>(*this, team, phase);
  }
};

template <class T>
struct SteerAscent {
  Shape shape;
  T *momentum, *stride, *peak;
  const T *gradient, *objective, *pace;
  QNORM_ARGUMENTS(momentum, stride, peak, gradient, objective, pace);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, 0}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int) const {
    const Tile tile = team.tile;
    const T *uphill = gradient + tile.at, rate = pace[0], decay = pace[1];
    T *mean = momentum + tile.at, *step = stride + tile.box_at;
    team.each([=](int i) { mean[i] += rate * (finite_or_zero(uphill[i]) - mean[i]); });
    if (tile.row == tile.example * shape.draws) team.each([=](int i) { step[i] *= decay; });
    if (team.leads() && tile.begin == 0)
      peak[tile.row] = larger(objective[tile.row], peak[tile.row]);
  }
};

template <class T>
struct ScatterProbe {
  Shape shape;
  T* probe;
  Counter* counter;
  const T *position, *width, *stride, *lower, *upper;
  QNORM_ARGUMENTS(probe, counter, position, width, stride, lower, upper);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, 1}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    if (phase == 1) return advance(team, counter);
    const Tile tile = team.tile;
    const T *centre = position + tile.at, *step = stride + tile.box_at, strides = width[tile.row];
    const T *low = lower + tile.box_at, *high = upper + tile.box_at;
    const auto bits = team.bits(counter[tile.row]);
    T* point = probe + tile.at;
    team.each([=, &bits](int i) {
      const T noise = strides * step[i] * (2 * to_uniform<T>(bits[i]) - 1);
      point[i] = clamp(centre[i] + noise, low[i], high[i]);
    });
  }
};

// These two are in qnorm_cuda/ops/attack.py too.
constexpr double kMostGrowth = 4, kMostRadius = 1e12;

template <class T>
struct ResizeBall {
  int64_t examples;
  T *next_radius, *nearest, *gap;
  const T *distance, *margin, *clean;
  QNORM_ARGUMENTS(next_radius, nearest, gap, distance, margin, clean);
  QNORM_EACH_ROW(examples, 1);

  QNORM_INLINE void run_row(int64_t row) const {
    const bool broke = margin[row] > 0;
    const T ratio = clean[row] / (clean[row] - margin[row]), secant = ratio == ratio ? ratio : T(0);
    if (broke) nearest[row] = smaller(distance[row], nearest[row]);
    gap[row] = broke ? 1 - clamp(secant, T(0.5), T(1)) : T(0.4) * gap[row];
    const T growth = secant > 0 ? clamp(secant, T(1.2), T(kMostGrowth)) : T(kMostGrowth);
    const T wider = smaller(next_radius[row] * growth, T(kMostRadius));
    next_radius[row] = nearest[row] < T(kInfinity) ? nearest[row] * (1 - gap[row]) : wider;
  }
};

}  // namespace qnorm

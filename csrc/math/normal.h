// The standard normal distribution, tilted as in shift.h; and with `on_sphere` the
// direction of such a draw, which with no tilt is uniform on the unit sphere.
//
// Only the coordinates where `free` is 1 take part, and `dimensions` counts them. The rest stay 0.
#pragma once

#include "math/anneal.h"
#include "math/phases.h"
#include "math/shift.h"

namespace qnorm {

// The slots of the workspace. The last four are of the new tilt, after a fitting step.
enum NormalSum {
  kPointPoint,
  kTiltPoint,
  kNormaliser,
  kTiltTilt,
  kPullPoint,
  kPullPull,
  kNewPointPoint,
  kNewTiltMean,
  kNewNormaliser,
  kNewAimMean
};

// A draw's length, given its direction u, has a density proportional to r^(n-1) exp(r t - r^2 / 2)
// with t = tilt . u. That of log r peaks at this r.
QNORM_INLINE double likeliest_length(double t, double n) {
  return std::sqrt(n) * std::exp(std::asinh(t / (2 * std::sqrt(n))));
}

// Trapezoids in log r, half a standard deviation wide: good to 1e-6 in 3 dimensions, and better in
// more. The left tail is the longer.
constexpr int kLengthNodes = 48, kNodesBelowPeak = 32;

// The integral over log r of that density, over its value at the peak.
template <class Team>
QNORM_PHASE double length_spread(const Team& team, double peak, double n) {
  const double width = 0.5 / std::sqrt(n + peak * peak);
  return width * team.sum(kLengthNodes, [&](int node) {
    const double x = (node - kNodesBelowPeak) * width, excess = std::expm1(x);
    return std::exp(n * (x - excess) - peak * excess * peak * excess / 2);
  });
}

template <class Team, class T>
QNORM_PHASE void post_lean(const Team& team, double* sums, const T* position, const T* tilt,
                           const T* hinge) {
  team.post(sums, kPointPoint, [=](int i) { return position[i] * position[i]; });
  team.post(sums, kTiltPoint,
            [=](int i) { return slope_at(position[i], tilt[i], hinge[i]) * position[i]; });
}

// tilt . position. A point that rounding took off the sphere is put back on it.
template <class Team>
QNORM_PHASE double posted_lean(const Team& team, const double* sums, bool on_sphere) {
  const double along = team.posted(sums, kTiltPoint);
  return on_sphere ? along / std::sqrt(larger(team.posted(sums, kPointPoint), 1e-30)) : along;
}

template <class Team, class T>
QNORM_PHASE void post_normaliser(const Team& team, double* sums, int slot, const T* tilt,
                                 const T* hinge) {
  team.post(sums, slot, [=](int i) { return Shift<T>(tilt[i], hinge[i]).log_normaliser(); });
}

// With respect to the base, for a row's first tile. On the sphere the length is integrated out.
template <class Team>
QNORM_PHASE double posted_log_density(const Team& team, const double* sums, double n,
                                      bool on_sphere) {
  if (team.tile.begin) return 0;
  const double t = posted_lean(team, sums, on_sphere), normaliser = team.posted(sums, kNormaliser);
  if (!on_sphere) return t - normaliser;
  const double peak = likeliest_length(t, n), plain = std::sqrt(n);
  const double spread = length_spread(team, peak, n);
  return peak * t / 2 + n * std::log(peak / plain) +
         std::log(spread / length_spread(team, plain, n)) - normaliser;
}

// The two ends of a draw on the sphere: one phase posts its length, and the next divides by it.
template <class Team, class T>
QNORM_PHASE void post_length(const Team& team, double* sums, int slot, const T* position) {
  team.post(sums, slot, [=](int i) { return position[i] * position[i]; });
}

template <class Team, class T>
QNORM_PHASE void onto_sphere(const Team& team, const double* sums, int slot, T* values) {
  const T shrink = T(1 / std::sqrt(larger(team.posted(sums, slot), 1e-30)));
  team.each([=](int i) { values[i] *= shrink; });
}

template <class T>
struct NormalPlain {
  Shape shape;
  T* position;
  double* sums;
  const T *free, *hinge, *dimensions;
  const Counter* counter;
  int64_t on_sphere;
  QNORM_ARGUMENTS(position, sums, free, hinge, dimensions, counter, on_sphere);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, on_sphere ? 1 : 0}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    T* drawn = position + team.tile.at;
    if (phase == 1) return onto_sphere(team, sums, kPointPoint, drawn);
    const T* is_free = free + team.tile.box_at;
    const auto bits = team.bits(counter[team.tile.row]);
    team.each([&](int i) { drawn[i] = is_free[i] * normal_from<T>(bits[i]); });
    if (on_sphere) post_length(team, sums, kPointPoint, drawn);
  }
};

template <class T>
struct NormalDraw {
  Shape shape;
  int64_t components;
  T* position;
  double* sums;
  const T* tilts;
  const int64_t* component;
  const T *free, *hinge, *dimensions;
  const Counter* counter;
  const int64_t* point;
  int64_t points, on_sphere;
  QNORM_ARGUMENTS(position, sums, tilts, component, free, hinge, dimensions, counter, point, points,
                  on_sphere);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, on_sphere ? 1 : 0}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    const Tile tile = team.tile;
    T* drawn = position + tile.at;
    if (phase == 1) return onto_sphere(team, sums, kPointPoint, drawn);
    const int64_t chosen = clamp(component[tile.row], int64_t(0), components - 1);
    const T* shift = tilts + (tile.example * components + chosen) * shape.size + tile.begin;
    const T *is_free = free + tile.box_at, *side = hinge + tile.box_at;
    const uint32_t number = uint32_t(point[tile.row]), count = uint32_t(points);
    const auto bits = team.bits(counter[tile.row]);
    team.each([&](int i) {
      drawn[i] = is_free[i] * Shift<T>(shift[i], side[i]).draw(on_lattice(bits[i], number, count));
    });
    if (on_sphere) post_length(team, sums, kPointPoint, drawn);
  }
};

// Its rows are the pairs of a tilt and a draw.
template <class T>
struct NormalLogDensity {
  Shape shape;
  int64_t draws;
  const T *tilts, *position, *free, *hinge, *dimensions;
  double *log_density, *sums;
  int64_t on_sphere;
  QNORM_ARGUMENTS(tilts, position, free, hinge, dimensions, log_density, sums, on_sphere);

  QNORM_INLINE Shape tiles() const { return {shape.examples, shape.draws * draws, shape.size}; }
  QNORM_INLINE Phases phases() const { return {0, 1}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    const Tile tile = team.tile;
    if (phase == 0) {
      const int64_t draw = tile.example * draws + tile.row % draws;
      const T *shift = tilts + tile.row / draws * shape.size + tile.begin,
              *side = hinge + tile.box_at;
      post_lean(team, sums, position + draw * shape.size + tile.begin, shift, side);
      post_normaliser(team, sums, kNormaliser, shift, side);
    } else {
      set_row(team, log_density,
              posted_log_density(team, sums, dimensions[tile.example], on_sphere));
    }
  }
};

// The tilt that the gradient alone would choose, bounded so that its square is finite.
template <class T>
QNORM_INLINE T pull_of(T gradient, T power) {
  return clamp(power * finite_or_zero(gradient), T(-1e15), T(1e15));
}

// Far from the answer a whole step overshoots. It may double the tilt, and add as much as shifts
// each coordinate by this many standard deviations.
constexpr double kLongestShift = 0.2;

template <class T>
struct NormalUpdate {
  Shape shape;
  QNORM_FIT_FIELDS;
  double* sums;
  const T *gradient, *free, *hinge, *dimensions;
  int64_t on_sphere;
  QNORM_ARGUMENTS(QNORM_FIT, sums, gradient, free, hinge, dimensions, on_sphere);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, 2}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    if (phase == 0) return measure(team);
    if (phase == 1) return step(team);
    finish(team);
  }

  template <class Team>
  QNORM_PHASE void measure(const Team& team) const {
    const Tile tile = team.tile;
    const T *shift = tilt + tile.at, *drawn = position + tile.at, *side = hinge + tile.box_at;
    const T *uphill = gradient + tile.at, times = power[tile.row];
    const auto pull = [=](int i) { return pull_of(uphill[i], times); };
    post_lean(team, sums, drawn, shift, side);
    post_normaliser(team, sums, kNormaliser, shift, side);
    team.post(sums, kTiltTilt, [=](int i) { return shift[i] * shift[i]; });
    team.post(sums, kPullPull, [=](int i) { return pull(i) * pull(i); });
    team.post(sums, kPullPoint, [=](int i) {
      const T term = pull(i) * drawn[i];
      return acts_at(drawn[i], side[i]) ? term : T(0);
    });
  }

  // On the sphere, the slope of the log-density is the tilt times the draw's length.
  template <class Team>
  QNORM_PHASE double length(const Team& team) const {
    if (!on_sphere) return 1;
    return likeliest_length(posted_lean(team, sums, true), dimensions[team.tile.example]);
  }

  template <class Team>
  QNORM_PHASE void step(const Team& team) const {
    const Tile tile = team.tile;
    const double n = dimensions[tile.example], square = team.posted(sums, kTiltTilt);
    const double scale = length(team), pulled = std::sqrt(team.posted(sums, kPullPull));
    const double longest = (kLongestShift * std::sqrt(n) + std::sqrt(square)) * scale;
    set_row(team, log_density, posted_log_density(team, sums, n, on_sphere));
    set_row(team, tilt_squares, square);

    T *shift = tilt + tile.at, *drawn = position + tile.at;
    const T *uphill = gradient + tile.at, *is_free = free + tile.box_at,
            *side = hinge + tile.box_at;
    const T share = T(smaller(longest / pulled, double(rate[tile.row])));
    const T times = power[tile.row], divisor = T(scale);
    // The draw is not needed again, so it gives way to the tilt that it aims at.
    const double steps = team.sum(tile.count, [=](int i) {
      const Shift<T> old(shift[i], side[i]);
      const T pull = pull_of(uphill[i], times) / divisor, chance = old.kept / old.mass;
      const T aim = acts_at(drawn[i], side[i]) ? pull : old.tilt();
      const T move = (aim - old.tilt()) / (chance + share * (1 - chance));
      shift[i] = allowed_tilt(old.tilt() + share * move, side[i]);
      drawn[i] = aim;
      return move * move;
    });
    if (team.leads()) step_squares[tile.index] = steps;
    const auto next = [=](int i) { return Shift<T>(shift[i], side[i]); };
    team.post(sums, kNewAimMean, [=](int i) { return drawn[i] * next(i).mean(); });
    team.post(sums, kNewTiltMean, [=](int i) { return shift[i] * next(i).mean(); });
    post_normaliser(team, sums, kNewNormaliser, shift, side);
    const auto bits = team.bits(counter[tile.row]);
    team.each([&](int i) { drawn[i] = is_free[i] * next(i).draw(bits[i]); });
    if (on_sphere) post_length(team, sums, kNewPointPoint, drawn);
  }

  // A draw's mean square is n + tilt . mean, and on the sphere its length hardly varies from that.
  template <class Team>
  QNORM_PHASE void finish(const Team& team) const {
    const double n = dimensions[team.tile.example], along = team.posted(sums, kNewTiltMean);
    const double after = on_sphere ? std::sqrt(larger(n + along, 1.0)) : 1;
    const double level = on_sphere ? along / 2 + n / 2 * std::log(after * after / n) : along;
    const double scale = length(team), reached = scale * team.posted(sums, kNewAimMean) / after;
    set_row(team, gain, reached - team.posted(sums, kPullPoint));
    set_row(team, divergence, level - team.posted(sums, kNewNormaliser));
    if (on_sphere) onto_sphere(team, sums, kNewPointPoint, position + team.tile.at);
  }
};

constexpr double kFarthestLatent = 8;

// The turn of anneal.h. On the sphere, `slope` holds the scaling onto it too.
template <class T>
struct NormalTurn {
  Shape shape;
  QNORM_CHAIN_FIELDS;
  double* sums;
  const T *gradient, *free, *hinge, *dimensions;
  int64_t on_sphere;
  QNORM_ARGUMENTS(QNORM_CHAIN, sums, gradient, free, hinge, dimensions, on_sphere);

  QNORM_INLINE Levels<T> levels() const { return {residual, proposal_residual}; }
  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return on_sphere ? Phases{0, 3} : Phases{1, 2}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    if (phase == 0) return measure(team);
    if (phase == 1) return end_step(team);
    if (phase == 2) return begin_step(team);
    onto_sphere(team, sums, kNewPointPoint, position + team.tile.at);
    onto_sphere(team, sums, kNewPointPoint, slope + team.tile.at);
  }

  template <class Team>
  QNORM_PHASE void measure(const Team& team) const {
    const T *drawn = position + team.tile.at, *uphill = gradient + team.tile.at;
    const T scale = pull[team.tile.row];
    post_lean(team, sums, drawn, tilt + team.tile.at, hinge + team.tile.box_at);
    team.post(sums, kPullPoint, [=](int i) { return pull_of(uphill[i], scale) * drawn[i]; });
  }

  // The last half kick. On the sphere, only the part of the force across the point counts.
  template <class Team>
  QNORM_PHASE void end_step(const Team& team) const {
    const int64_t row = team.tile.row, at = team.tile.at;
    double of_tilt = 1 / double(power[row]), outward = 0;
    if (on_sphere) {
      const double lean = posted_lean(team, sums, true);
      of_tilt *= likeliest_length(lean, dimensions[team.tile.example]);
      outward = team.posted(sums, kPullPoint) - of_tilt * lean;
    }
    const T by_tilt = T(of_tilt), by_point = T(outward), scale = pull[row];
    const T impulse = step_size[row] * temperature[row] / 2;
    const T *shift = tilt + at, *drawn = position + at, *uphill = gradient + at;
    const T* side = hinge + team.tile.box_at;
    // The slope is not needed again, so it gives way to the proposal's force.
    T *pushed = slope + at, *moving = proposal_momentum + at;
    const double energy = team.sum(team.tile.count, [=](int i) {
      const T across = pull_of(uphill[i], scale) - by_tilt * slope_at(drawn[i], shift[i], side[i]) -
                       by_point * drawn[i];
      const T push = finite_or_zero(across * pushed[i]);
      const T before = moving[i];
      pushed[i] = push;
      moving[i] = before + impulse * push;
      return kick_energy(before, impulse * push);
    });
    if (team.leads()) energy_change[team.tile.index] = energy + energy_offset(*this, team.tile);
  }

  template <class Team>
  QNORM_PHASE void begin_step(const Team& team) const {
    const int64_t row = team.tile.row, at = team.tile.at;
    const bool moves = metropolis_accepts(counter[row], team.total(energy_change));
    T *held = latent + at, *carried = momentum + at, *push = force + at, *drawn = position + at;
    T *tried = proposal + at, *moving = proposal_momentum + at, *steepness = slope + at;
    const T *shift = tilt + at, *is_free = free + team.tile.box_at,
            *side = hinge + team.tile.box_at;
    if (moves) {
      team.each([=](int i) {
        held[i] = tried[i];
        carried[i] = moving[i];
        push[i] = steepness[i];
      });
    }
    const Stride<T> stride(*this, row);
    const T kept = moves ? stride.kept : -stride.kept;
    const auto bits = team.bits(counter[row]);
    const double energy = team.sum(team.tile.count, [&](int i) {
      const T fresh = kept * carried[i] + stride.renewed * is_free[i] * normal_from<T>(bits[i]);
      const T kick = stride.impulse * push[i], from = held[i];
      const T turned = from * stride.cos + (fresh + kick) * stride.sin;
      carried[i] = fresh;
      tried[i] = turned;
      moving[i] = (fresh + kick) * stride.cos - from * stride.sin;
      return kick_energy(fresh, kick);
    });
    if (team.leads()) record_turn(*this, team.tile, moves, -energy);
    team.each([=](int i) {
      const T z = clamp(tried[i], T(-kFarthestLatent), T(kFarthestLatent));
      const Tails<T> tails(z);
      const Shifted<T> found = Shift<T>(shift[i], side[i]).quantile(tails.below, tails.above);
      drawn[i] = is_free[i] * found.position;
      steepness[i] = is_free[i] * found.slope * exp(-z * z / 2);
    });
    if (on_sphere) post_length(team, sums, kNewPointPoint, drawn);
  }
};

}  // namespace qnorm

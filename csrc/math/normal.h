// The standard normal distribution, tilted by a shift of its mean; and with `on_sphere` the
// direction of such a draw, which with no shift is uniform on the unit sphere.
//
// Only the coordinates where `free` is 1 take part, and `dimensions` counts them. The rest stay 0.
#pragma once

#include "math/anneal.h"
#include "math/phases.h"

namespace qnorm {

// The slots of the workspace: sums of products of the tilt, the point and the pull.
enum NormalSum { kPointPoint, kTiltPoint, kTiltTilt, kPullPoint, kPullTilt, kPullPull };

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

// A tilt's log-density with respect to the base, from the sums of products that were posted.
template <class Team>
QNORM_PHASE double shifted_log_density(const Team& team, const double* sums, double n,
                                       bool on_sphere) {
  const double along = team.posted(sums, kTiltPoint), square = team.posted(sums, kTiltTilt);
  if (!on_sphere) return along - square / 2;
  const double t = along / std::sqrt(larger(team.posted(sums, kPointPoint), 1e-30));
  const double peak = likeliest_length(t, n), plain = std::sqrt(n);
  const double spread = length_spread(team, peak, n);
  return (peak * t - square) / 2 + n * std::log(peak / plain) +
         std::log(spread / length_spread(team, plain, n));
}

template <class Team, class T>
QNORM_PHASE void post_products(const Team& team, double* sums, const T* tilt, const T* position) {
  team.post(sums, kPointPoint, [=](int i) { return position[i] * position[i]; });
  team.post(sums, kTiltPoint, [=](int i) { return tilt[i] * position[i]; });
  team.post(sums, kTiltTilt, [=](int i) { return tilt[i] * tilt[i]; });
}

// The two ends of a draw on the sphere: one phase posts its length, and the next divides by it.
template <class Team, class T>
QNORM_PHASE void post_length(const Team& team, double* sums, int slot, const T* position) {
  team.post(sums, slot, [=](int i) { return position[i] * position[i]; });
}

template <class Team, class T>
QNORM_PHASE void onto_sphere(const Team& team, const double* sums, int slot, T* position) {
  const T shrink = T(1 / std::sqrt(larger(team.posted(sums, slot), 1e-30)));
  team.each([=](int i) { position[i] *= shrink; });
}

template <class T>
QNORM_INLINE T normal_from(uint32_t bits) {
  return normal_quantile(to_uniform<T>(bits));
}

template <class T>
struct NormalPlain {
  Shape shape;
  T* position;
  double* sums;
  const T *free, *dimensions;
  const Counter* counter;
  int64_t on_sphere;
  QNORM_ARGUMENTS(position, sums, free, dimensions, counter, on_sphere);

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
  const T *free, *dimensions;
  const Counter* counter;
  const int64_t* point;
  int64_t points, on_sphere;
  QNORM_ARGUMENTS(position, sums, tilts, component, free, dimensions, counter, point, points,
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
    const T* is_free = free + tile.box_at;
    const uint32_t number = uint32_t(point[tile.row]), count = uint32_t(points);
    const auto bits = team.bits(counter[tile.row]);
    team.each([&](int i) {
      drawn[i] = shift[i] + is_free[i] * normal_from<T>(on_lattice(bits[i], number, count));
    });
    if (on_sphere) post_length(team, sums, kPointPoint, drawn);
  }
};

// Its rows are the pairs of a tilt and a draw.
template <class T>
struct NormalLogDensity {
  Shape shape;
  int64_t draws;
  const T *tilts, *position, *free, *dimensions;
  double *log_density, *sums;
  int64_t on_sphere;
  QNORM_ARGUMENTS(tilts, position, free, dimensions, log_density, sums, on_sphere);

  QNORM_INLINE Shape tiles() const { return {shape.examples, shape.draws * draws, shape.size}; }
  QNORM_INLINE Phases phases() const { return {0, 1}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    const Tile tile = team.tile;
    if (phase == 0) {
      const int64_t draw = tile.example * draws + tile.row % draws;
      post_products(team, sums, tilts + tile.row / draws * shape.size + tile.begin,
                    position + draw * shape.size + tile.begin);
    } else {
      const double n = dimensions[tile.example];
      set_row(team, log_density, tile.begin ? 0 : shifted_log_density(team, sums, n, on_sphere));
    }
  }
};

// The tilt that the gradient alone would choose, bounded so that its square is finite.
template <class T>
QNORM_INLINE T pull_of(T gradient, T power) {
  return clamp(power * finite_or_zero(gradient), T(-1e15), T(1e15));
}

// Far from the answer a whole step overshoots. It may double the tilt's slope, and add as much as
// shifts each coordinate by this many standard deviations.
constexpr double kLongestShift = 1;

// A fitting step, from the sums of products. It moves the slope of the tilt's log-density, which is
// the tilt itself, or on the sphere the tilt times a draw's usual length sqrt(n + tilt^2).
struct ShiftStep {
  double keep, take;  // the new tilt is keep * tilt + take * pull
  double step_squares, gain, divergence;

  QNORM_INLINE ShiftStep(double tilt_tilt, double pull_tilt, double pull_pull, double pull_point,
                         double rate, double n, bool on_sphere) {
    const double length = on_sphere ? std::sqrt(n + tilt_tilt) : 1;
    const double slope_slope = length * length * tilt_tilt, pull_slope = length * pull_tilt;
    step_squares = larger(pull_pull - 2 * pull_slope + slope_slope, 0.0);
    const double longest = kLongestShift * (on_sphere ? n : std::sqrt(n)) + std::sqrt(slope_slope);
    const double share = smaller(longest / std::sqrt(step_squares), rate), rest = 1 - share;
    const double square = larger(
        rest * rest * slope_slope + 2 * rest * share * pull_slope + share * share * pull_pull, 0.0);
    const double next = on_sphere ? std::sqrt((n + std::sqrt(n * n + 4 * square)) / 2) : 1;
    keep = rest * length / next;
    take = share / next;
    gain = (keep * pull_tilt + take * pull_pull) / next - pull_point;
    divergence = on_sphere ? n / 2 * std::log(next * next / n) : square / 2;
  }
};

template <class T>
struct NormalUpdate {
  Shape shape;
  T *tilt, *position;
  double *log_density, *step_squares, *tilt_squares, *gain, *divergence, *sums;
  const T *gradient, *free, *dimensions, *power, *rate;
  const Counter* counter;
  int64_t on_sphere;
  QNORM_ARGUMENTS(tilt, position, log_density, step_squares, tilt_squares, gain, divergence, sums,
                  gradient, free, dimensions, power, rate, counter, on_sphere);

  static constexpr int kNewLength = kPullPull + 1;  // other tiles still read the slots before it

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, on_sphere ? 2 : 1}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    if (phase == 0) return measure(team);
    if (phase == 1) return step(team);
    onto_sphere(team, sums, kNewLength, position + team.tile.at);
  }

  template <class Team>
  QNORM_PHASE void measure(const Team& team) const {
    const T *shift = tilt + team.tile.at, *drawn = position + team.tile.at;
    const T *slope = gradient + team.tile.at, times = power[team.tile.row];
    const auto pull = [=](int i) { return pull_of(slope[i], times); };
    post_products(team, sums, shift, drawn);
    team.post(sums, kPullPoint, [=](int i) { return pull(i) * drawn[i]; });
    team.post(sums, kPullTilt, [=](int i) { return pull(i) * shift[i]; });
    team.post(sums, kPullPull, [=](int i) { return pull(i) * pull(i); });
  }

  template <class Team>
  QNORM_PHASE void step(const Team& team) const {
    const Tile tile = team.tile;
    const double n = dimensions[tile.example], square = team.posted(sums, kTiltTilt);
    const double pull_tilt = team.posted(sums, kPullTilt), pull_pull = team.posted(sums, kPullPull);
    const ShiftStep next(square, pull_tilt, pull_pull, team.posted(sums, kPullPoint),
                         rate[tile.row], n, on_sphere);
    set_row(team, log_density, tile.begin ? 0 : shifted_log_density(team, sums, n, on_sphere));
    set_row(team, step_squares, next.step_squares);
    set_row(team, tilt_squares, square);
    set_row(team, gain, next.gain);
    set_row(team, divergence, next.divergence);

    T *shift = tilt + tile.at, *drawn = position + tile.at;
    const T *slope = gradient + tile.at, *is_free = free + tile.box_at;
    const T times = power[tile.row], keep = T(next.keep), take = T(next.take);
    const auto bits = team.bits(counter[tile.row]);
    team.each([&](int i) {
      const T moved = keep * shift[i] + take * pull_of(slope[i], times);
      shift[i] = moved;
      drawn[i] = moved + is_free[i] * normal_from<T>(bits[i]);
    });
    if (on_sphere) post_length(team, sums, kNewLength, drawn);
  }
};

// The turn of anneal.h. Here a chain's point is its tilt plus its latent, scaled onto the sphere.
template <class T>
struct NormalTurn {
  Shape shape;
  T *position, *slope, *proposal, *proposal_momentum, *latent, *momentum, *force, *residual;
  int64_t* accepted;
  double *kinetic, *energy_change, *sums;
  const T *gradient, *proposal_residual, *tilt, *free, *dimensions, *power;
  const T *step_size, *temperature, *next_step_size, *next_temperature, *persistence;
  const Counter* counter;
  int64_t on_sphere;
  QNORM_ARGUMENTS(position, slope, proposal, proposal_momentum, latent, momentum, force, residual,
                  accepted, kinetic, energy_change, sums, gradient, proposal_residual, tilt, free,
                  dimensions, power, step_size, temperature, next_step_size, next_temperature,
                  persistence, counter, on_sphere);

  QNORM_INLINE Levels<T> levels() const { return {residual, proposal_residual}; }
  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return on_sphere ? Phases{0, 3} : Phases{1, 2}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    if (phase == 0) return measure(team);
    if (phase == 1) return end_step(team);
    if (phase == 2) return begin_step(team);
    onto_sphere(team, sums, kPointPoint, position + team.tile.at);
  }

  template <class Team>
  QNORM_PHASE void measure(const Team& team) const {
    const int64_t at = team.tile.at;
    const T *shift = tilt + at, *tried = proposal + at, *uphill = gradient + at;
    const auto point = [=](int i) { return shift[i] + tried[i]; };
    team.post(sums, kPointPoint, [=](int i) { return point(i) * point(i); });
    team.post(sums, kTiltPoint, [=](int i) { return shift[i] * point(i); });
    team.post(sums, kPullPoint, [=](int i) { return pull_of(uphill[i], T(1)) * point(i); });
  }

  // The last half kick. On the sphere, the force is the part across the point, over its length.
  template <class Team>
  QNORM_PHASE void end_step(const Team& team) const {
    const int64_t row = team.tile.row, at = team.tile.at;
    double of_gradient = 1, of_tilt = 1 / double(power[row]), of_point = 0;
    if (on_sphere) {
      const double square = larger(team.posted(sums, kPointPoint), 1e-30);
      const double along = team.posted(sums, kTiltPoint);
      of_gradient = 1 / std::sqrt(square);
      of_tilt *= likeliest_length(along * of_gradient, dimensions[team.tile.example]) * of_gradient;
      of_point = (of_gradient * team.posted(sums, kPullPoint) - of_tilt * along) / square;
    }
    const T by_gradient = T(of_gradient), by_tilt = T(of_tilt), by_point = T(of_point);
    const T impulse = step_size[row] * temperature[row] / 2;
    const T *shift = tilt + at, *tried = proposal + at, *uphill = gradient + at;
    T *pushed = slope + at, *moving = proposal_momentum + at;
    const double energy = team.sum(team.tile.count, [=](int i) {
      const T push = finite_or_zero(by_gradient * pull_of(uphill[i], T(1)) - by_tilt * shift[i] -
                                    by_point * (shift[i] + tried[i]));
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
    T *tried = proposal + at, *moving = proposal_momentum + at;
    const T *pushed = slope + at, *shift = tilt + at, *is_free = free + team.tile.box_at;
    if (moves) {
      team.each([=](int i) {
        held[i] = tried[i];
        carried[i] = moving[i];
        push[i] = pushed[i];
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
      drawn[i] = shift[i] + turned;
      return kick_energy(fresh, kick);
    });
    if (team.leads()) record_turn(*this, team.tile, moves, -energy);
    if (on_sphere) post_length(team, sums, kPointPoint, drawn);
  }
};

}  // namespace qnorm

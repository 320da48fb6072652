// What the search works out about its tilts between two rounds. qnorm_cuda/ops/candidates.py
// explains each kernel, and has the same constants.
#pragma once

#include "math/phases.h"

namespace qnorm {

constexpr double kMeeting = 2, kAngle = 0.15, kLinearBelow = -40;
constexpr double kNudge = 1.1, kLargestCorrection = 3, kMostNats = 1000;

struct FiniteMean {
  double sum = 0, count = 0;

  QNORM_INLINE void add(double term) {
    if (std::fabs(term) < kInfinity) sum += term, count += 1;
  }
  QNORM_INLINE double value() const { return count ? sum / count : -kInfinity; }
};

QNORM_INLINE double extrapolate(double log_loss, double gain) {
  const double loss = larger(exp(log_loss), 1e-20), error_rate = -std::expm1(-loss);
  const double before = log_loss < kLinearBelow ? log_loss : loss + log(error_rate);
  const double margin = before + gain * loss / error_rate;
  if (log_loss != log_loss) return log_loss;
  if (margin < kLinearBelow) return margin;
  return log(margin > -kLinearBelow ? margin : std::log1p(exp(margin)));
}

template <class T>
struct SummariseFit {
  int64_t examples, draws, steps;
  const T* power;
  const double* trace;
  double* summary;
  int64_t taken;
  QNORM_ARGUMENTS(power, trace, summary, taken);
  QNORM_EACH_ROW(examples, draws);

  QNORM_INLINE void run_row(int64_t row) const {
    const int64_t rows = examples * draws;
    const double q = power[row];
    FiniteMean forecast, level, change, step_squares;
    double last = kInfinity;
    for (int64_t step = 0; step < steps; ++step) {
      const double *losses = trace + step * 7 * rows + row, *sums = losses + 2 * rows;
      const double log_weight = q * losses[0] - sums[0];
      forecast.add(q * extrapolate(losses[rows], sums[3 * rows] / q) - sums[4 * rows]);
      level.add(log_weight);
      change.add((log_weight - last) * (log_weight - last));
      step_squares.add(sums[rows]);
      last = log_weight;
    }
    summary[row] = forecast.value();
    summary[rows + row] = level.value();
    summary[2 * rows + row] = std::sqrt(larger(change.value() / 2, 0.0));
    summary[3 * rows + row] = clamp(step_squares.value() / (1 + taken / 2.0), 1e-12, 1e30);
  }
};

template <class T>
struct TiltHeadings {
  Shape shape;
  const T* tilts;
  double* both;
  QNORM_ARGUMENTS(tilts, both);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, 0}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int) const {
    const T* tilt = tilts + team.tile.at;
    double *wide = both + team.tile.at, *heading = wide + shape.rows() * shape.size;
    team.each([=](int i) {
      const T a = tilt[i], size = smaller(std::fabs(a), T(1e18));
      const T length =
          size < T(1e-3) ? size - size * size * size / 6 : log(size + std::sqrt(size * size + 1));
      wide[i] = a, heading[i] = a < 0 ? -length : length;
    });
  }
};

template <class T>
struct MergeTilts {
  int64_t examples, count;
  const T *products, *headings, *figures;
  T *merged, *mixing;
  int64_t* homes;
  QNORM_ARGUMENTS(products, headings, figures, merged, mixing, homes);

  QNORM_INLINE Shape tiles() const { return {examples, 1, 1}; }
  QNORM_INLINE Phases phases() const { return {0, 0}; }

  // Of one example's tilts. 1 or less is a meeting.
  QNORM_INLINE T apart(int64_t first, int one, int other) const {
    const T *dots = products + first * count, *turns = headings + first * count;
    const T* noise = figures + 4 * examples * count + first;
    const int64_t both = one * count + other, own = one * (count + 1), its = other * (count + 1);
    const T squares = (dots[own] + dots[its] - 2 * dots[both]) / T(kMeeting);
    const T angle = (1 - turns[both] / std::sqrt(turns[own] * turns[its])) / T(kAngle);
    const T noisy = larger(angle, squares / (1 + larger(noise[one], noise[other])));
    return smaller(smaller(noisy, squares), T(1e30));
  }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int) const {
    const int64_t rows = examples * count, first = team.tile.example * count;
    const T *value = figures + rows + first, *finders = value + 2 * rows, *noise = value + 3 * rows;
    int64_t *is_gone = homes + first, *home = is_gone + rows;
    const int size = int(count);
    team.each(0, size, [&](int one) {
      bool meets = false;
      for (int other = 0; other < size && !meets; ++other) {
        const bool is_better =
            value[other] > value[one] || (value[other] == value[one] && other < one);
        meets = is_better && apart(first, one, other) <= 1;
      }
      is_gone[one] = meets;
    });
    team.sync();
    team.each(0, size, [&](int one) {
      T least = T(kInfinity);
      int nearest = one;
      for (int other = 0; other < size && is_gone[one]; ++other) {
        const T distance = is_gone[other] ? T(kInfinity) : apart(first, one, other);
        if (distance < least) least = distance, nearest = other;
      }
      home[one] = nearest;
    });
    team.sync();
    team.each(0, size, [&](int one) {
      const auto worth = [=](int i) {
        return is_gone[i] ? T(-kInfinity) : larger(value[i], T(-kInfinity));
      };
      int place = 0;
      for (int other = 0; other < size; ++other) {
        place += worth(other) > worth(one) || (worth(other) == worth(one) && other < one);
      }
      T *weights = mixing + (first + place) * count, *out = merged + first + place;
      for (int figure = 0; figure < 7; ++figure)
        out[figure * rows] = figures[figure * rows + first + one];
      T precision = 0, found_by = 0;
      for (int other = 0; other < size; ++other) {
        const bool is_member = home[other] == one;
        const bool is_used = other == one || (is_member && value[other] > T(-kInfinity) &&
                                              apart(first, other, one) <= 1);
        weights[other] = is_used ? 1 / noise[other] : T(0);
        precision += weights[other];
        found_by += is_member ? finders[other] : T(0);
      }
      for (int other = 0; other < size; ++other) weights[other] /= precision;
      out[rows] = worth(one);
      if (is_gone[one]) out[2 * rows] = T(-kInfinity);
      out[3 * rows] = found_by;
      out[4 * rows] = 1 / precision;
    });
  }
};

template <class T>
struct WeighModes {
  int64_t examples, draws, count;
  const T* scores;
  const double* figures;
  double *weights, *signs;
  double q, least;
  QNORM_ARGUMENTS(scores, figures, weights, signs, q, least);
  QNORM_EACH_ROW(examples, 1);

  QNORM_INLINE static double bounded(double mass) { return clamp(mass, -1e300, 1e300); }

  QNORM_INLINE void weigh(int64_t row, const double* level, const double* spread) const {
    const double wide = finite_or_zero(spread[0]), temper = larger(wide / 4, 1.0);
    LogSum drawn, total;
    for (int64_t i = 0; i < draws; ++i)
      drawn.add(q * larger(double(scores[row * draws + i]), -kInfinity));
    const double plain = bounded(drawn.value() - log(20.0 * draws)) / temper;
    const auto mass = [=](int64_t i) {
      return bounded(level[i] + smaller(wide * wide / 2, wide)) / temper;
    };
    for (int64_t i = 0; i < count; ++i) total.add(mass(i));
    total.add(plain);
    for (int64_t i = 0; i < count; ++i)
      weights[row * count + i] = exp(mass(i) - total.peak) / total.mass;
    signs[row] = least + (1 - least) * exp(plain - total.peak) / total.mass;
  }

  QNORM_INLINE void run_row(int64_t row) const {
    const int64_t rows = examples * count;
    const double *target = figures + row * count, *level = target + 2 * rows;
    const double *finders = target + 3 * rows, *spread = target + 5 * rows;
    weigh(row, level, spread);

    const auto found = [=](int64_t i) {
      return finders[i] != 0 ? larger(level[i], -kInfinity) : -kInfinity;
    };
    int64_t best = 0, peers = 0;
    for (int64_t i = 0; i < count; ++i) best = found(i) > found(best) ? i : best;
    const auto is_peer = [=](int64_t i) {
      return target[i] == target[best] && found(i) > -kInfinity;
    };
    const auto lucky = [=](int64_t i) { return found(i) + 2 * spread[i]; };
    double all = 0, lone = 0, middle = NAN;
    for (int64_t i = 0; i < count; ++i) {
      const double share = exp(found(i) - found(best));
      all += share, lone += share * (finders[i] == 1), peers += is_peer(i);
    }
    for (int64_t i = 0; i < count; ++i) {
      int64_t under = 0;
      for (int64_t j = 0; j < count && is_peer(i); ++j) {
        under += is_peer(j) && (lucky(j) < lucky(i) || (lucky(j) == lucky(i) && j < i));
      }
      if (is_peer(i) && under == (peers - 1) / 2) middle = lucky(i);
    }
    signs[examples + row] = finite_or_zero(lone / all) * (found(best) - middle);
  }
};

template <class T>
struct AimTilts {
  int64_t examples, draws;
  const T* measured;
  T* aimed;
  QNORM_ARGUMENTS(measured, aimed);
  QNORM_EACH_ROW(examples, draws);

  QNORM_INLINE static double or_zero(double value) { return value == value ? value : 0; }

  QNORM_INLINE void run_row(int64_t row) const {
    const int64_t rows = examples * draws;
    const double divergence = measured[row], nudged = measured[rows + row];
    const double shortfall = measured[2 * rows + row], excess = measured[3 * rows + row];
    const double variance = larger((nudged - divergence) / ((kNudge * kNudge - 1) / 2), 1e-6);
    const double nats = larger(divergence, 1e-30), freedom = clamp(variance / (2 * nats), 0.1, 1.0);
    const double step = clamp(or_zero(shortfall / variance) * freedom, -0.99, kLargestCorrection);
    double scale = clamp(exp(log(1 + step) / freedom), 1 / kLargestCorrection, kLargestCorrection);
    scale = smaller(scale, std::sqrt(kMostNats / nats));
    scale = variance > 1e-2 || scale > 1 ? scale : 1;

    const double reach = clamp(or_zero(-excess / variance), -1.0, 1e15);
    const double ahead = clamp(reach, 0.0, 0.999), in_the_open = reach * reach / 2;
    const double at_wall = larger(-log(1 - ahead) - ahead - in_the_open, 0.0);
    const double rest = in_the_open + (1 - freedom) * at_wall;
    double bound = excess - divergence + reach * (excess + variance * reach) - variance * rest;
    bound = std::fabs(bound) < kInfinity ? bound : -kInfinity;
    aimed[row] = T(scale);
    aimed[rows + row] = T(smaller(bound, 0.0));
    aimed[2 * rows + row] = T(smaller(-divergence, bound));
    aimed[3 * rows + row] = T(scale * scale);
  }
};

}  // namespace qnorm

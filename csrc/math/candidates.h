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
    const T* noise = figures + 3 * examples * count + first;
    const int64_t both = one * count + other, own = one * (count + 1), its = other * (count + 1);
    const T squares = (dots[own] + dots[its] - 2 * dots[both]) / T(kMeeting);
    const T angle = (1 - turns[both] / std::sqrt(turns[own] * turns[its])) / T(kAngle);
    const T noisy = larger(angle, squares / (1 + larger(noise[one], noise[other])));
    return smaller(smaller(noisy, squares), T(1e30));
  }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int) const {
    const int64_t rows = examples * count, first = team.tile.example * count;
    const T *value = figures + first, *finders = value + 2 * rows, *noise = value + 3 * rows;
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
      T *weights = mixing + (first + one) * count, *out = merged + first + one;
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
      out[0] = is_gone[one] ? T(-kInfinity) : value[one];
      out[rows] = is_gone[one] ? T(-kInfinity) : value[rows + one];
      out[2 * rows] = found_by;
      out[3 * rows] = 1 / precision;
    });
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

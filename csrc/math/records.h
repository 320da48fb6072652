// The few numbers that a sampler keeps for each row between two model calls. Each of these kernels
// stands for a dozen torch operators on tiny tensors, and gives a thread one row.
#pragma once

#include "math/anneal.h"
#include "math/phases.h"

// The fields of `Ledger` in qnorm_cuda/ops/records.py, and their order there.
#define QNORM_LEDGER_FIELDS                  \
  double *estimates, *total;                 \
  T *last_weight, *proposal_weight, *spread; \
  const T *slack, *floor, *steepness;        \
  int64_t* counted
#define QNORM_LEDGER \
  estimates, total, last_weight, proposal_weight, spread, slack, floor, steepness, counted

namespace qnorm {

// These are in qnorm_cuda/ops/records.py too, which explains them.
constexpr double kStepScale = 1.3, kStepPower = -0.8;
constexpr double kLeastSpread = 0.5, kTargetAcceptance = 0.7, kSoftness = 4;

template <class T>
QNORM_INLINE double sum_of(const T* first, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += first[i];
  return sum;
}

// The row of a schedule that a counter has reached, `late` steps after it began.
QNORM_INLINE int64_t step_of(const Counter& counter, int64_t steps, int64_t late = 0) {
  return (int64_t(uint32_t(counter.step)) + steps - late) % steps;
}

template <class T>
struct RecordFit {
  Shape shape;
  int64_t steps;
  QNORM_FIT_FIELDS;
  T* average;
  const T* heading;
  double *recent_squares, *trace, *sums;
  const T *schedule, *log_loss, *objective;
  int64_t keeps_reach;
  QNORM_ARGUMENTS(QNORM_FIT, average, heading, recent_squares, trace, schedule, sums, log_loss,
                  objective, keeps_reach);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, 1}; }

  QNORM_INLINE void record(int64_t row) const {
    const int64_t rows = shape.rows(), tiles = shape.row_tiles();
    const int64_t step = step_of(counter[row], steps);
    double* now = trace + step * 7 * rows + row;
    double* last = trace + (step_of(counter[row], steps, 1) * 7 + 2) * rows + row;
    now[0] = log_loss[row], now[rows] = objective[row];
    last[0] = sum_of(log_density + row * tiles, tiles);
    last[rows] = sum_of(step_squares + row * tiles, tiles);
    last[2 * rows] = sum_of(tilt_squares + row * tiles, tiles);
    last[3 * rows] = sum_of(gain + row * tiles, tiles);
    last[4 * rows] = sum_of(divergence + row * tiles, tiles);
    const double recent =
        step > 1 && recent_squares[row] > 0 ? (recent_squares[row] + last[rows]) / 2 : last[rows];
    const T* pace = schedule + 4 * step;
    const double most = pace[2] * (pace[3] + std::sqrt(last[2 * rows])) / std::sqrt(recent);
    const T trusted = T(step > 0 && most < 1 ? pace[0] * most : pace[0]);
    recent_squares[row] = recent;
    rate[row] = std::fabs(objective[row]) < T(kInfinity) ? trusted : T(0);
    counter[row].step += 1;
  }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    const Tile tile = team.tile;
    const bool is_first = team.leads() && tile.begin == 0;
    T *lean = tilt + tile.at, *mean = average + tile.at;
    const T* along = heading + tile.at;
    if (phase == 0) {
      if (is_first) record(tile.row);
      if (!keeps_reach) return;
      team.post(sums, 0, [=](int i) { return lean[i] * along[i]; });
      team.post(sums, 1, [=](int i) { return along[i] * along[i]; });
      return;
    }
    const int64_t step = step_of(counter[tile.row], steps, 1);
    const T weight = schedule[4 * step + 1];
    T growth = 1;
    if (keeps_reach && step > 0) {
      growth = T(clamp(finite_or_zero(team.posted(sums, 0) / team.posted(sums, 1)), 0.5, 2.0));
    }
    team.each([=](int i) {
      mean[i] = weight == 1 ? lean[i] : mean[i] + weight * (lean[i] - mean[i]);
      lean[i] /= growth;
    });
    if (is_first) power[tile.row] /= growth;
  }
};

// `record_fit`, and then `tilt_update`.
template <class T>
struct FitStep {
  RecordFit<T> record;
  const T *gradient, *lower, *upper;
  QNORM_ARGUMENTS(record.tilt, record.position, record.power, record.rate, record.counter,
                  record.log_density, record.step_squares, record.tilt_squares, record.gain,
                  record.divergence, record.average, record.heading, record.recent_squares,
                  record.trace, record.schedule, record.sums, record.log_loss, record.objective,
                  gradient, lower, upper, record.keeps_reach);

  QNORM_INLINE TiltUpdate<T> update() const {
    const RecordFit<T>& r = record;
    return {r.shape,      r.tilt,        r.position,     r.power,        r.rate,
            r.counter,    r.log_density, r.step_squares, r.tilt_squares, r.gain,
            r.divergence, gradient,      lower,          upper};
  }
};

// From (B, M, K, tiles) log-densities of each component and tile, and (B, M) log weights.
template <class T>
QNORM_INLINE double mixture_at(const T* by_tile, const T* log_weights, int64_t components,
                               int64_t draws, int64_t tiles, int64_t row) {
  const int64_t example = row / draws, draw = row % draws;
  LogSum total;
  for (int64_t at = example * components; at < (example + 1) * components; ++at) {
    total.add(log_weights[at] + sum_of(by_tile + (at * draws + draw) * tiles, tiles));
  }
  return total.value();
}

template <class T>
struct MixDensities {
  int64_t examples, draws, components, row_tiles;
  T* log_density;
  const T *by_tile, *log_weights;
  QNORM_ARGUMENTS(log_density, by_tile, log_weights);
  QNORM_EACH_ROW(examples, draws);

  QNORM_INLINE void run_row(int64_t row) const {
    log_density[row] = T(mixture_at(by_tile, log_weights, components, draws, row_tiles, row));
  }
};

template <class T>
struct AnnealPrepare {
  Shape shape;
  int64_t steps, components;
  QNORM_CHAIN_FIELDS;
  QNORM_LEDGER_FIELDS;
  const double *path, *by_tile, *log_weights;
  const T* score;
  double boundary;
  QNORM_ARGUMENTS(QNORM_CHAIN, QNORM_LEDGER, path, score, by_tile, log_weights, boundary);
  QNORM_EACH_ROW(shape.examples, shape.draws);

  QNORM_INLINE void run_row(int64_t row) const {
    const double beta = path[4 * step_of(counter[row], steps, 1)];
    const T longest = T(kStepScale) * std::pow(spread[row] * T(beta), T(kStepPower));
    next_step_size[row] = smaller(longest, T(kPi / 2));
    next_temperature[row] = T(beta * power[row]);
    const bool is_failure = boundary < kInfinity;
    const T gap = T(boundary) - score[row];
    T level = score[row];
    if (is_failure) {
      const T behind = clamp(steepness[row] * gap / T(kSoftness), T(-1e30), T(1e30));
      level = -2 * T(kSoftness) * (larger(behind, T(0)) + std::log1p(exp(-std::fabs(behind))));
      pull[row] = 2 * steepness[row] / (1 + exp(-behind));
    }
    const double density =
        mixture_at(by_tile, log_weights, components, shape.draws, shape.row_tiles(), row);
    const T found = larger(T(level - density / power[row]), T(-kInfinity));
    proposal_residual[row] = larger(floor[row], found);
    proposal_weight[row] = floor[row] > found ? found - floor[row] : T(0);
    if (is_failure) proposal_weight[row] = gap >= 0 ? T(-kInfinity) : -level;
  }
};

template <class T>
struct AnnealSettle {
  Shape shape;
  int64_t steps;
  QNORM_CHAIN_FIELDS;
  QNORM_LEDGER_FIELDS;
  const double* path;
  QNORM_ARGUMENTS(QNORM_CHAIN, QNORM_LEDGER, path);
  QNORM_EACH_ROW(shape.examples, shape.draws);

  QNORM_INLINE void run_row(int64_t row) const {
    const int64_t row_tiles = shape.row_tiles();
    const double* now = path + 4 * step_of(counter[row], steps, 1);
    const double rise = now[1], tuning_rate = now[2];
    if (accepted[row] > counted[row]) last_weight[row] = proposal_weight[row];
    LogSum so_far;
    so_far.add(total[row]), so_far.add(last_weight[row]);
    total[row] = so_far.value();
    const double most = slack[row], change = sum_of(energy_change + row * row_tiles, row_tiles);
    if (accepted[row] > counted[row] && change + most > -kInfinity)
      estimates[row] -= smaller(larger(change + most, -most), most) / power[row];
    kinetic[row * row_tiles] += most;
    counted[row] = accepted[row];
    if (rise != 0) estimates[row] += rise * residual[row];
    if (tuning_rate != 0) {
      const double chance = smaller(larger(exp(-change), 0.0), 1.0);
      const double corrected = spread[row] * exp(tuning_rate * (kTargetAcceptance - chance));
      spread[row] = T(larger(corrected, kLeastSpread));
    }
    step_size[row] = next_step_size[row];
    temperature[row] = next_temperature[row];
    persistence[row] = T(now[3]);
    counter[row].step += 1;
  }
};

}  // namespace qnorm

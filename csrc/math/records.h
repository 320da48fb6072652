// The few numbers that a sampler keeps for each row between two model calls. Each of these kernels
// stands for a dozen torch operators on tiny tensors, and gives a thread one row.
#pragma once

#include "math/phases.h"

namespace qnorm {

// These four are in qnorm_cuda/ops/records.py too, which explains them.
constexpr double kStepScale = 1.3, kStepPower = -0.8;
constexpr double kLeastSpread = 0.5, kTargetAcceptance = 0.7;

QNORM_INLINE double sum_of(const double* first, int64_t count) {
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
  int64_t examples, draws, steps, row_tiles;
  T *rate, *weight;
  double* step_squares;
  T* loss_trace;
  double* sum_trace;
  Counter* counter;
  const T *log_loss, *objective;
  const double* by_tile;
  const T* schedule;
  QNORM_ARGUMENTS(rate, weight, step_squares, loss_trace, sum_trace, counter, log_loss, objective,
                  by_tile, schedule);
  QNORM_EACH_ROW(examples, draws);

  QNORM_INLINE void run_row(int64_t row) const {
    const int64_t rows = examples * draws, step = step_of(counter[row], steps);
    const int64_t last = step_of(counter[row], steps, 1);
    for (int sum = 0; sum < 5; ++sum) {
      sum_trace[(last * 5 + sum) * rows + row] =
          sum_of(by_tile + (sum * rows + row) * row_tiles, row_tiles);
    }
    loss_trace[step * 2 * rows + row] = log_loss[row];
    loss_trace[(step * 2 + 1) * rows + row] = objective[row];
    const T* now = schedule + 4 * step;
    const double latest = sum_trace[(last * 5 + 1) * rows + row];
    const double tilt_squares = sum_trace[(last * 5 + 2) * rows + row];
    step_squares[row] = step_squares[row] > 0 ? (step_squares[row] + latest) / 2 : latest;
    const double most = now[2] * (now[3] + std::sqrt(tilt_squares)) / std::sqrt(step_squares[row]);
    const T trusted = T(most < 1 ? now[0] * most : now[0]);
    rate[row] = std::fabs(objective[row]) < T(kInfinity) ? trusted : T(0);
    weight[row] = now[1];
    counter[row].step += 1;
  }
};

// From (B, M, K, N) log-densities of each component and tile, and (B, M) log weights.
template <class Op>
QNORM_INLINE double mixture_at(const Op& op, int64_t row) {
  const int64_t example = row / op.draws, draw = row % op.draws;
  LogSum total;
  for (int64_t at = example * op.components; at < (example + 1) * op.components; ++at) {
    const double* tiles = op.by_tile + (at * op.draws + draw) * op.row_tiles;
    total.add(op.log_weights[at] + sum_of(tiles, op.row_tiles));
  }
  return total.value();
}

template <class T>
struct WeighDraws {
  int64_t examples, draws, components, row_tiles;
  T* kept;
  double* log_density;
  const T* log_loss;
  const double *by_tile, *log_weights;
  QNORM_ARGUMENTS(kept, log_density, log_loss, by_tile, log_weights);
  QNORM_EACH_ROW(examples, draws);

  QNORM_INLINE void run_row(int64_t row) const {
    kept[row] = log_loss[row];
    log_density[row] = mixture_at(*this, row);
  }
};

template <class T>
struct AnnealPrepare {
  int64_t examples, draws, components, row_tiles, steps;
  T *proposal_residual, *proposal_weight, *next_step_size, *next_temperature;
  const T *log_loss, *floor, *spread, *power;
  const double *by_tile, *log_weights, *path;
  const Counter* counter;
  QNORM_ARGUMENTS(proposal_residual, proposal_weight, next_step_size, next_temperature, log_loss,
                  floor, spread, power, by_tile, log_weights, path, counter);
  QNORM_EACH_ROW(examples, draws);

  QNORM_INLINE void run_row(int64_t row) const {
    const double beta = path[4 * step_of(counter[row], steps, 1)];
    const T step_size = T(kStepScale) * std::pow(spread[row] * T(beta), T(kStepPower));
    next_step_size[row] = smaller(step_size, T(kPi / 2));
    next_temperature[row] = T(beta * power[row]);
    const T residual =
        larger(T(log_loss[row] - mixture_at(*this, row) / power[row]), T(-kInfinity));
    proposal_residual[row] = larger(floor[row], residual);
    proposal_weight[row] = floor[row] > residual ? residual - floor[row] : T(0);
  }
};

template <class T>
struct AnnealSettle {
  int64_t examples, draws, row_tiles, steps;
  T* last_weight;
  double* estimates;
  T *spread, *step_size, *temperature, *persistence;
  int64_t* counted;
  Counter* counter;
  double* kinetic;
  const int64_t* accepted;
  const T *slack, *power, *proposal_weight, *residual, *next_step_size, *next_temperature;
  const double *energy_change, *path;
  QNORM_ARGUMENTS(last_weight, estimates, spread, step_size, temperature, persistence, counted,
                  counter, kinetic, accepted, slack, power, proposal_weight, residual,
                  next_step_size, next_temperature, energy_change, path);
  QNORM_EACH_ROW(examples, draws);

  QNORM_INLINE void run_row(int64_t row) const {
    const double* now = path + 4 * step_of(counter[row], steps, 1);
    const double rise = now[1], tuning_rate = now[2];
    if (accepted[row] > counted[row]) last_weight[row] = proposal_weight[row];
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

template <class T>
struct SoftenFailure {
  int64_t examples, draws;
  T *potential, *pull, *to_failure;
  const T *score, *boundary, *power;
  int64_t softness;
  QNORM_ARGUMENTS(potential, pull, to_failure, score, boundary, power, softness);
  QNORM_EACH_ROW(examples, draws);

  QNORM_INLINE void run_row(int64_t row) const {
    const T gap = boundary[row] - score[row];
    const T behind = clamp(power[row] * gap / T(softness), T(-1e30), T(1e30));
    const T softplus = larger(behind, T(0)) + std::log1p(exp(-std::fabs(behind)));
    potential[row] = -2 * T(softness) * softplus;
    pull[row] = 2 * power[row] / (1 + exp(-behind));
    to_failure[row] = gap >= 0 ? T(-kInfinity) : -potential[row];
  }
};

}  // namespace qnorm

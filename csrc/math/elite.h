// The search that needs no gradient: its highest points, and the walks that start from them.
// qnorm_cuda/ops/elite.py explains each, and has the same constants.
#pragma once

#include "math/walk.h"

namespace qnorm {

constexpr double kApart = 0.2, kShortestStep = 0.03, kLongestStep = 0.5;
constexpr double kWalkAcceptance = 0.2, kLeastReach = 0.01, kStepDown = 3;

template <class T>
struct MergeElite {
  int64_t examples, kept, dimensions, draws, room;
  T* level;
  double* elite;
  const T* log_loss;
  const double* points;
  double* pool;
  T* pool_levels;
  QNORM_ARGUMENTS(level, elite, log_loss, points, pool, pool_levels);

  QNORM_INLINE Shape tiles() const { return {examples, 1, 1}; }
  QNORM_INLINE Phases phases() const { return {0, 0}; }

  QNORM_INLINE void copy_point(double* to, const double* from) const {
    for (int64_t i = 0; i < dimensions; ++i) to[i] = from[i];
  }

  QNORM_INLINE bool are_close(const double* one, const double* other) const {
    for (int64_t i = 0; i < dimensions; ++i) {
      if (!(std::fabs(one[i] - other[i]) < kApart)) return false;
    }
    return true;
  }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int) const {
    const int64_t example = team.tile.example, size = dimensions;
    double *best = elite + example * kept * size, *all = pool + example * room * size;
    T *best_level = level + example * kept, *raw = pool_levels + example * 2 * room;
    T* thinned = raw + room;
    const auto is_higher = [=](int j, int i) {
      return (raw[j] > raw[i]) | ((raw[j] == raw[i]) & (j < i));
    };
    for (int64_t first = 0; first < draws && room > kept; first += room - kept) {
      const int count = int(smaller(room, kept + draws - first));
      team.each(0, count, [&](int i) {
        const int64_t row = example * draws + first + i - kept;
        copy_point(all + i * size, i < kept ? best + i * size : points + row * size);
        raw[i] = larger(i < kept ? best_level[i] : log_loss[row], T(-kInfinity));
      });
      team.sync();
      team.each(0, count, [&](int i) {
        bool is_crowded = false;
        for (int j = 0; j < count && !is_crowded; ++j) {
          is_crowded = is_higher(j, i) && are_close(all + i * size, all + j * size);
        }
        thinned[i] = is_crowded ? T(-kInfinity) : raw[i];
      });
      team.sync();
      team.each(0, count, [&](int i) {
        int place = 0;
        for (int j = 0; j < count; ++j) {
          place += (thinned[j] > thinned[i]) | ((thinned[j] == thinned[i]) & is_higher(j, i));
        }
        if (place >= kept) return;
        copy_point(best + place * size, all + i * size);
        best_level[place] = thinned[i];
      });
      team.sync();
    }
  }
};

template <class T>
struct RestartWalks {
  int64_t examples, draws, dimensions, kept, rounds;
  Walk<T> walk;
  double* reach;
  Counter* round_counter;
  const T* level;
  const double* elite;
  const T* power;
  const int64_t* starts;
  int64_t moves;
  QNORM_ARGUMENTS(QNORM_WALK, reach, round_counter, level, elite, power, starts, moves);

  QNORM_INLINE Shape tiles() const { return {examples, 1, 1}; }
  QNORM_INLINE Phases phases() const { return {0, 0}; }

  // Each parameter has two lots: whether it moves, and on what scale.
  QNORM_INLINE double lot(int64_t row, int64_t number) const {
    return to_uniform<double>(philox(round_counter[row], uint32_t(number / 4))[number % 4]);
  }

  QNORM_INLINE void vary_steps(int64_t row) const {
    double least = 1;
    for (int64_t i = 0; i < dimensions; ++i) least = smaller(lot(row, 2 * i), least);
    for (int64_t i = 0; i < dimensions; ++i) {
      const double chosen = lot(row, 2 * i);
      const double scale =
          kShortestStep * std::pow(kLongestStep / kShortestStep, lot(row, 2 * i + 1));
      walk.step_size[row * dimensions + i] =
          chosen < 0.5 || chosen == least ? reach[row] * scale : 0;
    }
  }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int) const {
    const int64_t example = team.tile.example, first = example * draws;
    const double moved =
        team.sum(int(draws), [&](int k) { return double(walk.accepted[first + k]); });
    const T* levels = level + example * kept;
    const T gap = finite_or_zero(levels[0] - levels[smaller(draws, kept) - 1]);
    team.each(0, int(draws), [&](int chain) {
      const int64_t row = first + chain, round = uint32_t(round_counter[row].step) % rounds;
      const int64_t start = chain % clamp(starts[round], int64_t(1), kept);
      walk.log_loss[row] = levels[start];
      const double* from = elite + (example * kept + start) * dimensions;
      for (int64_t i = 0; i < dimensions; ++i) {
        walk.cube[row * dimensions + i] = walk.proposal[row * dimensions + i] = from[i];
      }
      const double change = round ? exp(moved / (draws * moves) - kWalkAcceptance) : 1;
      reach[row] = clamp(reach[row] * change, kLeastReach, 1.0);
      vary_steps(row);
      walk.temperature[row] = smaller(T(kStepDown) / gap, power[example]);
      walk.accepted[row] = 0;
      round_counter[row].step += 1;
      walk.step(row, dimensions, T(NAN));
    });
  }
};

}  // namespace qnorm

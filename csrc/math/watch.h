// Whether each example's gradients are of any use, in one launch with the record of its worst
// input.
#pragma once

#include "math/phases.h"
#include "math/worst.h"

namespace qnorm {

template <class T>
struct WatchGradient {
  int64_t examples, draws, size, parameters;
  const T *inputs, *log_loss;
  T *worst_input, *worst_log_loss;
  int64_t* faults;
  const T* gradient;
  T *balance, *least;
  double* sums;
  int64_t remember;
  QNORM_ARGUMENTS(inputs, log_loss, worst_input, worst_log_loss, faults, gradient, balance, least,
                  sums, remember);

  QNORM_INLINE Shape tiles() const { return {examples, 1, size}; }
  QNORM_INLINE Phases phases() const { return {0, 1}; }

  template <class Team>
  QNORM_PHASE void keep(const Team& team) const {
    const KeepWorst<T> op{examples, draws,       size,           inputs,
                          log_loss, worst_input, worst_log_loss, faults};
    const Worst<T> worst = find_worst(op, team.tile);
    team.sync();  // every member reads the old record before it changes
    if (team.leads()) record_worst(op, team.tile, worst);
    if (worst.row < 0) return;
    const T* from = inputs + worst.row * size + team.tile.begin;
    T* to = worst_input + team.tile.at;
    team.each([=](int i) { to[i] = from[i]; });
  }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    const int64_t example = team.tile.example, row = example * draws;
    if (phase == 0) {
      if (remember) keep(team);
      // The inputs' tiles share out the gradient, which may be of another size.
      const int64_t share = (parameters + team.row_tiles - 1) / team.row_tiles;
      const int64_t first = smaller(team.tile.begin / kTileSize * share, parameters);
      const int count = int(smaller(share, parameters - first));
      double length = 0;
      for (int64_t draw = 0; draw < draws; ++draw) {
        const T* own = gradient + (row + draw) * parameters + first;
        length += team.sum(count, [=](int i) { return std::fabs(own[i]); });
      }
      if (team.leads()) sums[team.tile.index * kSlots] = length;
      return;
    }

    if (team.tile.begin) return;
    const double length = team.posted(sums, 0);
    if (!team.leads()) return;
    balance[example] += length > 0 && length < kInfinity ? 1 : -1;
    least[example] = smaller(log_loss[row], least[example]);
  }
};

}  // namespace qnorm

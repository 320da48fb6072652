// Whether each example's gradients are of any use.
#pragma once

#include "math/phases.h"

namespace qnorm {

template <class T>
struct WatchGradient {
  Shape shape;
  const T *gradient, *log_loss;
  T *balance, *least;
  double* sums;
  QNORM_ARGUMENTS(gradient, log_loss, balance, least, sums);

  QNORM_INLINE Shape tiles() const { return {shape.examples, 1, shape.size}; }
  QNORM_INLINE Phases phases() const { return {0, 1}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    const int64_t example = team.tile.example, row = example * shape.draws;
    if (phase == 0) {
      double size = 0;
      for (int64_t draw = 0; draw < shape.draws; ++draw) {
        const T* own = gradient + (row + draw) * shape.size + team.tile.begin;
        size += team.sum(team.tile.count, [=](int i) { return std::fabs(own[i]); });
      }
      return team.post(sums, 0, [=](int i) { return i ? 0 : size; });
    }

    if (team.tile.begin) return;
    const double size = team.posted(sums, 0);
    if (!team.leads()) return;
    balance[example] += size > 0 && size < kInfinity ? 1 : -1;
    least[example] = smaller(log_loss[row], least[example]);
  }
};

}  // namespace qnorm

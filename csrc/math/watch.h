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
    const T* own = gradient + row * shape.size + team.tile.begin;
    if (phase == 0) return team.post(sums, 0, [=](int i) { return std::fabs(own[i]); });

    if (team.tile.begin) return;
    const double size = team.posted(sums, 0);
    if (!team.leads()) return;
    balance[example] += size > 0 && size < kInfinity ? 1 : -1;
    least[example] = smaller(log_loss[row], least[example]);
  }
};

}  // namespace qnorm

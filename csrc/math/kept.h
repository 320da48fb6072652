// The running mean of gradients that a kept tilt is made from.
#pragma once

#include "math/phases.h"

namespace qnorm {

template <class T>
struct FollowGradient {
  Shape shape;
  T* slope;
  double* squares;
  const T *gradient, *weight, *rate;
  const double* usual;
  QNORM_ARGUMENTS(slope, squares, gradient, weight, rate, usual);

  QNORM_INLINE Shape tiles() const { return shape; }
  QNORM_INLINE Phases phases() const { return {0, 1}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int phase) const {
    const Tile tile = team.tile;
    const T *fresh = gradient + tile.at, scale = weight[tile.row];
    if (phase == 0) {
      const double sum = team.sum(tile.count, [=](int i) {
        const double aim = fresh[i] / scale;
        return aim * aim;
      });
      if (team.leads()) squares[tile.index] = sum;
      return;
    }
    const double size = team.total(squares), room = team.total(usual) / size;
    const T share = T(rate[tile.row] * (room > 1 ? 1 : room));
    if (!(share > 0)) return;
    T* kept = slope + tile.at;
    team.each([=](int i) { kept[i] += share * (fresh[i] / scale - kept[i]); });
  }
};

}  // namespace qnorm

// Metropolis-Hastings on loss^temperature in a unit cube. Steps are Gaussian and reflect at the
// faces, so they are symmetric and the chain keeps the uniform distribution at temperature 0.
#pragma once

#include "math/hmc.h"
#include "math/phases.h"
#include "math/spatial.h"

namespace qnorm {

// `Walk` in qnorm_cuda/ops/walk.py.
template <class T>
struct Walk {
  T* log_loss;
  double *cube, *proposal, *step_size;
  int64_t* accepted;
  T* temperature;
  Counter* counter;

  // Judges the waiting proposal, whose log-loss is `proposed`, and makes the next.
  QNORM_INLINE void step(int64_t row, int64_t dimensions, T proposed) const {
    counter[row].step += 1;
    const double change = potential_change(temperature[row], log_loss[row], proposed);
    const bool accept = metropolis_accepts(counter[row], change);
    if (accept) log_loss[row] = proposed, accepted[row] += 1;
    double *at = cube + row * dimensions, *next = proposal + row * dimensions;
    for (int64_t first = 0; first < dimensions; first += 4) {
      const Quad<uint32_t> bits = philox(counter[row], uint32_t(first / 4));
      Direction<double> noise{};
      for (int lane = 0; lane < 4 && first + lane < dimensions; ++lane) {
        const int64_t i = first + lane;
        if (lane % 2 == 0) noise = normal_pair<double>(bits[lane], bits[lane + 1]);
        if (accept) at[i] = next[i];
        next[i] =
            fold(at[i] + step_size[row * dimensions + i] * (lane % 2 ? noise.sin : noise.cos), 1.0);
      }
    }
  }
};

#define QNORM_WALK                                                                          \
  walk.log_loss, walk.cube, walk.proposal, walk.step_size, walk.accepted, walk.temperature, \
      walk.counter

template <class T>
struct WalkStep {
  int64_t examples, draws, dimensions;
  Walk<T> walk;
  const T* proposal_log_loss;
  QNORM_ARGUMENTS(QNORM_WALK, proposal_log_loss);
  QNORM_EACH_ROW(examples, draws);

  QNORM_INLINE void run_row(int64_t row) const {
    walk.step(row, dimensions, proposal_log_loss[row]);
  }
};

}  // namespace qnorm

// Metropolis-Hastings on loss^temperature in a unit cube. Steps are Gaussian and reflect at the
// faces, so they are symmetric and the chain keeps the uniform distribution at temperature 0.
#pragma once

#include "math/hmc.h"
#include "math/spatial.h"

namespace qnorm {

// Chains of `dimensions` parameters. Every tile of an image keeps its own copy of its chain and
// takes the same step, so that no tile waits for another.
template <class T>
struct Chains {
  T* log_loss;
  double *cube, *proposal;
  int64_t* accepted;
  const T *proposal_log_loss, *temperature;
  const double* step_size;
  const Counter* counter;

  // Judges the waiting proposal and makes the next, which it returns.
  QNORM_INLINE const double* step(int64_t row, int64_t copy, int64_t dimensions,
                                  bool counts) const {
    const double change =
        potential_change(temperature[row], log_loss[copy], proposal_log_loss[row]);
    const bool accept = metropolis_accepts(counter[row], change);
    if (accept) log_loss[copy] = proposal_log_loss[row];
    if (accept && counts) accepted[row] += 1;
    double *at = cube + copy * dimensions, *next = proposal + copy * dimensions;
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
    return next;
  }
};

template <class T>
struct WalkStep {
  int64_t examples, draws, dimensions;
  Chains<T> chains;
  QNORM_ARGUMENTS(chains.log_loss, chains.cube, chains.proposal, chains.accepted,
                  chains.proposal_log_loss, chains.temperature, chains.step_size, chains.counter);
};

template <class T>
struct SpatialStep {
  Images out;
  T* warped;
  Chains<T> chains;
  const T* images;
  const Ranges* ranges;
  int64_t pad_height, pad_width;
  QNORM_ARGUMENTS(warped, chains.log_loss, chains.cube, chains.proposal, chains.accepted,
                  chains.proposal_log_loss, chains.temperature, chains.step_size, chains.counter,
                  images, ranges, pad_height, pad_width);

  QNORM_INLINE const double* step(const Tile& tile) const {
    return chains.step(tile.row, tile.index, kParameters, tile.begin == 0);
  }
};

}  // namespace qnorm

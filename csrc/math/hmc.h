// Hamiltonian Monte Carlo on loss^temperature in a box, with unit mass and reflecting walls.
#pragma once

#include "math/random.h"

namespace qnorm {

// A row's level is what its temperature multiplies: the log-loss, or an annealed chain's residual.
template <class T>
struct Levels {
  T* current;
  const T* proposed;
};

template <class T>
struct HmcLeapfrog {
  Shape shape;
  T *proposal, *momentum;
  const T *proposal_gradient, *lower, *upper, *step_size, *temperature;
  QNORM_ARGUMENTS(proposal, momentum, proposal_gradient, lower, upper, step_size, temperature);
};

template <class T>
struct HmcTurn {
  Shape shape;
  T *proposal, *momentum, *position, *gradient, *log_loss;
  int64_t* accepted;
  double *kinetic, *energy_change;
  const T *proposal_gradient, *proposal_log_loss, *lower, *upper;
  const T *step_size, *temperature, *next_temperature;
  const Counter* counter;
  QNORM_ARGUMENTS(proposal, momentum, position, gradient, log_loss, accepted, kinetic,
                  energy_change, step_size, temperature, next_temperature, counter,
                  proposal_gradient, proposal_log_loss, lower, upper);

  QNORM_INLINE Levels<T> levels() const { return {log_loss, proposal_log_loss}; }
};

// A coordinate that cannot move, or has no finite gradient, feels no force. The force is still a
// function of position alone, so the Metropolis test stays exact.
template <class T>
QNORM_INLINE T kick(T momentum, T impulse, T gradient, T lower, T upper) {
  return momentum + impulse * (upper > lower ? finite_or_zero(gradient) : T(0));
}

template <class T>
struct Phase {
  T position, momentum;
};

// Flies freely through mirror images of the interval, then folds back: any number of bounces.
template <class T>
QNORM_INLINE Phase<T> drift(T position, T momentum, T step_size, T lower, T upper) {
  const T width = upper - lower, free = position + step_size * momentum;
  const T bounces = width > 0 ? std::floor((free - lower) / width) : T(0);
  const bool mirrored = bounces != 2 * std::floor(bounces / 2);
  const T shifted = free - bounces * width;
  const T folded = mirrored ? upper - (shifted - lower) : shifted;
  return {clamp(folded, lower, upper), mirrored ? -momentum : momentum};
}

// A state whose loss is NaN or zero weighs nothing: a chain never enters one, and one that starts
// there wanders until it can leave.
QNORM_INLINE double potential_change(double temperature, double log_loss, double proposed) {
  const bool alive = log_loss > -kInfinity, stays_alive = proposed > -kInfinity;
  if (alive != stays_alive) return alive ? kInfinity : -kInfinity;
  if (!alive || temperature == 0 || log_loss == proposed) return 0;
  return temperature * (log_loss - proposed);
}

// One tile's part of the energy change, less its final kinetic energy. A row's first tile carries
// the potential, so that the Metropolis test reads nothing that the same launch writes.
template <class Turn>
QNORM_INLINE double energy_offset(const Turn& op, const Tile& tile) {
  const int64_t row = tile.row;
  const auto [current, proposed] = op.levels();
  const double potential =
      tile.begin ? 0 : potential_change(op.temperature[row], current[row], proposed[row]);
  return potential - op.kinetic[tile.index];
}

template <class Turn>
QNORM_INLINE void record_turn(const Turn& op, const Tile& tile, bool accepted, double kinetic) {
  op.kinetic[tile.index] = kinetic;
  if (accepted && tile.begin == 0) {
    op.levels().current[tile.row] = op.levels().proposed[tile.row];
    op.accepted[tile.row] += 1;
  }
}

}  // namespace qnorm

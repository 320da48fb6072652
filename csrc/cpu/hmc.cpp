// HMC in a box: a leapfrog step, and the turn from one trajectory to the next.
#include "math/hmc.h"

#include "cpu/noise.h"

namespace qnorm::cpu {

template <class T>
void hmc_leapfrog(const HmcLeapfrog<T>& op, const Context& context) {
  for_each_tile(op.shape, context, [&](const Tile tile) {
    const T step_size = op.step_size[tile.row], impulse = step_size * op.temperature[tile.row];
    const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
    const T* gradient = op.proposal_gradient + tile.at;
    T *proposal = op.proposal + tile.at, *momentum = op.momentum + tile.at;
#pragma omp simd
    for (int i = 0; i < tile.count; ++i) {
      const T kicked = kick(momentum[i], impulse, gradient[i], lower[i], upper[i]);
      const auto [moved, bounced] = drift(proposal[i], kicked, step_size, lower[i], upper[i]);
      proposal[i] = moved;
      momentum[i] = bounced;
    }
  });
}

template <class T>
void end_trajectory(const HmcTurn<T>& op, const Tile tile) {
  const T impulse = op.step_size[tile.row] * op.temperature[tile.row] / 2;
  const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
  const T *gradient = op.proposal_gradient + tile.at, *momentum = op.momentum + tile.at;
  T squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int i = 0; i < tile.count; ++i) {
    const T kicked = kick(momentum[i], impulse, gradient[i], lower[i], upper[i]);
    squares += kicked * kicked;
  }
  op.energy_change[tile.index] = squares / 2 + energy_offset(op, tile);
}

template <class T>
void begin_trajectory(const HmcTurn<T>& op, const Tile tile) {
  const double change = row_sum(op.energy_change, op.shape, tile.row);
  const bool accepted = metropolis_accepts(op.counter[tile.row], change);
  T *position = op.position + tile.at, *gradient = op.gradient + tile.at;
  T *proposal = op.proposal + tile.at, *momentum = op.momentum + tile.at;
  if (accepted) {
    std::copy_n(proposal, tile.count, position);
    std::copy_n(op.proposal_gradient + tile.at, tile.count, gradient);
  }

  const T step_size = op.step_size[tile.row];
  const T impulse = step_size * op.next_temperature[tile.row] / 2;
  const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
  const TileNormals<T> fresh(op.counter[tile.row], tile);
  T squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int i = 0; i < tile.count; ++i) {
    const T kicked = kick(fresh[i], impulse, gradient[i], lower[i], upper[i]);
    const auto [moved, bounced] = drift(position[i], kicked, step_size, lower[i], upper[i]);
    proposal[i] = moved;
    momentum[i] = bounced;
    squares += fresh[i] * fresh[i];
  }
  record_turn(op, tile, accepted, squares / 2);
}

template <class T>
void hmc_turn(const HmcTurn<T>& op, const Context& context) {
  for_each_tile(op.shape, context, [&](const Tile tile) { end_trajectory(op, tile); });
  for_each_tile(op.shape, context, [&](const Tile tile) { begin_trajectory(op, tile); });
}

QNORM_REGISTER(cpu, hmc_leapfrog);
QNORM_REGISTER(cpu, hmc_turn);

}  // namespace qnorm::cpu

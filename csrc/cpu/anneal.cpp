// The turn from one annealing step to the next.
#include "math/anneal.h"

#include "cpu/noise.h"

namespace qnorm::cpu {

template <class T>
void end_step(const AnnealTurn<T>& op, const Tile tile) {
  const T impulse = op.step_size[tile.row] * op.temperature[tile.row] / 2;
  const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
  const T *gradient = op.gradient + tile.at, *tilt = op.tilt + tile.at, power = op.power[tile.row];
  const T pull = op.pull[tile.row];
  // The slope is not needed again, so it gives way to the proposal's force.
  T *slope = op.slope + tile.at, *momentum = op.proposal_momentum + tile.at;
  T energy = 0;
#pragma omp simd reduction(+ : energy)
  for (int i = 0; i < tile.count; ++i) {
    const T force = latent_force(gradient[i], slope[i], tilt[i], lower[i], upper[i], power, pull);
    energy += kick_energy(momentum[i], impulse * force);
    momentum[i] += impulse * force;
    slope[i] = force;
  }
  op.energy_change[tile.index] = energy + energy_offset(op, tile);
}

template <class T>
void begin_step(const AnnealTurn<T>& op, const Tile tile) {
  const double change = row_sum(op.energy_change, op.shape, tile.row);
  const bool accepted = metropolis_accepts(op.counter[tile.row], change);
  T *latent = op.latent + tile.at, *momentum = op.momentum + tile.at, *force = op.force + tile.at;
  T *proposal = op.proposal + tile.at, *proposal_momentum = op.proposal_momentum + tile.at;
  T *position = op.position + tile.at, *slope = op.slope + tile.at;
  if (accepted) {
    std::copy_n(proposal, tile.count, latent);
    std::copy_n(proposal_momentum, tile.count, momentum);
    std::copy_n(slope, tile.count, force);
  }

  const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
  const T *tilt = op.tilt + tile.at, heading = accepted ? 1 : -1;
  const Stride<T> stride(op, tile.row);
  const TileNormals<T> noise(op.counter[tile.row], tile);
  T energy[kTileSize];
  QNORM_INDEPENDENT
  for (int i = 0; i < tile.count; ++i) {
    const Departure<T> next(stride, latent[i], heading * momentum[i], noise[i], force[i], tilt[i],
                            lower[i], upper[i]);
    momentum[i] = next.momentum;
    proposal[i] = next.proposal;
    proposal_momentum[i] = next.proposal_momentum;
    position[i] = next.position;
    slope[i] = next.slope;
    energy[i] = next.energy;
  }
  record_turn(op, tile, accepted, -tile_sum(tile, [&](int i) { return energy[i]; }));
}

template <class T>
void anneal_turn(const AnnealTurn<T>& op, const Context& context) {
  for_each_tile(op.shape, context, [&](const Tile tile) { end_step(op, tile); });
  for_each_tile(op.shape, context, [&](const Tile tile) { begin_step(op, tile); });
}

QNORM_REGISTER(cpu, anneal_turn);

}  // namespace qnorm::cpu

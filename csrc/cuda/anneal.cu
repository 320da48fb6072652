// The turn from one annealing step to the next: all the work between two model calls but the
// mixture's density. It has the shape of the turn in hmc.cu.
#include "math/anneal.h"

#include "cuda/reduce.cuh"

namespace qnorm::cuda {

// The last half kick. Returns the tile's part of the energy change.
template <class T>
__device__ double end_step(const AnnealTurn<T>& op, const Slot& slot) {
  const int64_t row = slot.tile.row;
  const Quad<T> lower = slot.load(op.lower + slot.box_at),
                upper = slot.load(op.upper + slot.box_at);
  const Quad<T> gradient = slot.load(op.gradient + slot.at), tilt = slot.load(op.tilt + slot.at);
  const T impulse = op.step_size[row] * op.temperature[row] / 2;
  // The slope is not needed again, so it gives way to the proposal's force.
  Quad<T> force = slot.load(op.slope + slot.at);
  Quad<T> momentum = slot.load(op.proposal_momentum + slot.at);
  T energy = 0;
  for (int i = 0; i < 4; ++i) {
    force[i] = latent_force(gradient[i], force[i], tilt[i], lower[i], upper[i], op.power[row],
                            op.pull[row]);
    energy += kick_energy(momentum[i], impulse * force[i]);
    momentum[i] += impulse * force[i];
  }
  slot.store(op.slope + slot.at, force);
  slot.store(op.proposal_momentum + slot.at, momentum);
  const double change = block_sum(energy + (threadIdx.x ? 0 : energy_offset(op, slot.tile)));
  if (threadIdx.x == 0) op.energy_change[slot.tile.index] = change;
  return change;
}

template <class T>
__device__ void begin_step(const AnnealTurn<T>& op, const Slot& slot, double energy_change) {
  const int64_t row = slot.tile.row;
  const bool accepted = metropolis_accepts(op.counter[row], energy_change);
  const Quad<T> latent = slot.load((accepted ? op.proposal : op.latent) + slot.at);
  const Quad<T> force = slot.load((accepted ? op.slope : op.force) + slot.at);
  Quad<T> momentum = slot.load((accepted ? op.proposal_momentum : op.momentum) + slot.at);
  if (accepted) {
    slot.store(op.latent + slot.at, latent);
    slot.store(op.force + slot.at, force);
  }

  const Quad<T> lower = slot.load(op.lower + slot.box_at),
                upper = slot.load(op.upper + slot.box_at);
  const Quad<T> tilt = slot.load(op.tilt + slot.at),
                noise = normals<T>(op.counter[row], slot.quad());
  const Stride<T> stride(op, row);
  Quad<T> proposal, proposal_momentum, position, slope;
  T energy = 0;
  for (int i = 0; i < 4; ++i) {
    const Departure<T> next(stride, latent[i], accepted ? momentum[i] : -momentum[i], noise[i],
                            force[i], tilt[i], lower[i], upper[i]);
    momentum[i] = next.momentum;
    proposal[i] = next.proposal;
    proposal_momentum[i] = next.proposal_momentum;
    position[i] = next.position;
    slope[i] = next.slope;
    energy += next.energy;
  }
  slot.store(op.momentum + slot.at, momentum);
  slot.store(op.proposal + slot.at, proposal);
  slot.store(op.proposal_momentum + slot.at, proposal_momentum);
  slot.store(op.position + slot.at, position);
  slot.store(op.slope + slot.at, slope);
  const double gained = block_sum(double(energy));
  if (threadIdx.x == 0) record_turn(op, slot.tile, accepted, -gained);
}

template <class T>
QNORM_KERNEL anneal_turn_kernel(const AnnealTurn<T> op) {
  const Slot slot(op.shape);
  begin_step(op, slot, end_step(op, slot));
}

template <class T>
QNORM_KERNEL anneal_end_kernel(const AnnealTurn<T> op) {
  end_step(op, Slot(op.shape));
}

template <class T>
QNORM_KERNEL anneal_begin_kernel(const AnnealTurn<T> op) {
  const Slot slot(op.shape);
  begin_step(op, slot, row_sum(op.energy_change, op.shape, slot.tile.row));
}

template <class T>
void anneal_turn(const AnnealTurn<T>& op, const Context& context) {
  launch_around_row_sum(anneal_turn_kernel<T>, anneal_end_kernel<T>, anneal_begin_kernel<T>, op,
                        context);
}

QNORM_REGISTER(cuda, anneal_turn);

}  // namespace qnorm::cuda

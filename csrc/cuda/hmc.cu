// HMC in a box: all the work between two model calls. A block takes a tile, so a few long rows
// still fill the card. The turn needs a row's whole energy, so it takes two launches where a row
// spans several blocks and one where it does not.
#include "math/hmc.h"

#include "cuda/reduce.cuh"

namespace qnorm::cuda {

// Kicks, drifts, and stores the next model input.
template <class Op, class T>
__device__ void advance(const Op& op, const Slot& slot, Quad<T> position, Quad<T> momentum,
                        const Quad<T>& gradient, T impulse) {
  const Quad<T> lower = slot.load(op.lower + slot.box_at),
                upper = slot.load(op.upper + slot.box_at);
  const T step_size = op.step_size[slot.tile.row];
  for (int i = 0; i < 4; ++i) {
    const T kicked = kick(momentum[i], impulse, gradient[i], lower[i], upper[i]);
    const Phase<T> moved = drift(position[i], kicked, step_size, lower[i], upper[i]);
    position[i] = moved.position;
    momentum[i] = moved.momentum;
  }
  slot.store(op.proposal + slot.at, position);
  slot.store(op.momentum + slot.at, momentum);
}

template <class T>
QNORM_KERNEL hmc_leapfrog_kernel(const HmcLeapfrog<T> op) {
  const Slot slot(op.shape);
  advance(op, slot, slot.load(op.proposal + slot.at), slot.load(op.momentum + slot.at),
          slot.load(op.proposal_gradient + slot.at),
          op.step_size[slot.tile.row] * op.temperature[slot.tile.row]);
}

// The last half kick. Returns the tile's part of the energy change.
template <class T>
__device__ double end_trajectory(const HmcTurn<T>& op, const Slot& slot) {
  const Quad<T> lower = slot.load(op.lower + slot.box_at),
                upper = slot.load(op.upper + slot.box_at);
  const Quad<T> momentum = slot.load(op.momentum + slot.at);
  const Quad<T> gradient = slot.load(op.proposal_gradient + slot.at);
  const T impulse = op.step_size[slot.tile.row] * op.temperature[slot.tile.row] / 2;
  T squares = 0;
  for (int i = 0; i < 4; ++i) {
    const T kicked = kick(momentum[i], impulse, gradient[i], lower[i], upper[i]);
    squares += kicked * kicked;
  }
  const double change = block_sum(squares / 2 + (threadIdx.x ? 0 : energy_offset(op, slot.tile)));
  if (threadIdx.x == 0) op.energy_change[slot.tile.index] = change;
  return change;
}

// The Metropolis test, the choice of state, fresh momentum and the first step.
template <class T>
__device__ void begin_trajectory(const HmcTurn<T>& op, const Slot& slot, double energy_change) {
  const int64_t row = slot.tile.row;
  const bool accepted = metropolis_accepts(op.counter[row], energy_change);
  const Quad<T> position = slot.load((accepted ? op.proposal : op.position) + slot.at);
  const Quad<T> gradient = slot.load((accepted ? op.proposal_gradient : op.gradient) + slot.at);
  if (accepted) {
    slot.store(op.position + slot.at, position);
    slot.store(op.gradient + slot.at, gradient);
  }
  const Quad<T> fresh = normals<T>(op.counter[row], slot.quad());
  advance(op, slot, position, fresh, gradient, op.step_size[row] * op.next_temperature[row] / 2);

  T squares = 0;
  for (int i = 0; i < 4; ++i) squares += i < slot.count ? fresh[i] * fresh[i] : T(0);
  const double kinetic = block_sum(double(squares) / 2);
  if (threadIdx.x == 0) record_turn(op, slot.tile, accepted, kinetic);
}

template <class T>
QNORM_KERNEL hmc_turn_kernel(const HmcTurn<T> op) {
  const Slot slot(op.shape);
  begin_trajectory(op, slot, end_trajectory(op, slot));
}

template <class T>
QNORM_KERNEL hmc_end_kernel(const HmcTurn<T> op) {
  end_trajectory(op, Slot(op.shape));
}

template <class T>
QNORM_KERNEL hmc_begin_kernel(const HmcTurn<T> op) {
  const Slot slot(op.shape);
  begin_trajectory(op, slot, row_sum(op.energy_change, op.shape, slot.tile.row));
}

template <class T>
void hmc_leapfrog(const HmcLeapfrog<T>& op, const Context& context) {
  launch(hmc_leapfrog_kernel<T>, op.shape.tiles(), op, context);
}

template <class T>
void hmc_turn(const HmcTurn<T>& op, const Context& context) {
  launch_around_row_sum(hmc_turn_kernel<T>, hmc_end_kernel<T>, hmc_begin_kernel<T>, op, context);
}

QNORM_REGISTER(cuda, hmc_leapfrog);
QNORM_REGISTER(cuda, hmc_turn);

}  // namespace qnorm::cuda

// The attack's step in a box: a block a tile. The tilt's scale needs sums over a whole row.
#include "math/attack.h"

#include "cuda/reduce.cuh"

namespace qnorm::cuda {

// A thread's part of the step, held in registers between its two halves.
template <class T>
struct Climb {
  Slot slot;
  Quad<T> trend, lower, upper;
  Pace<T> pace;

  __device__ explicit Climb(const AttackStep<T>& op)
      : slot(op.shape),
        trend(slot.load(op.trend + slot.at)),
        lower(slot.load(op.lower + slot.box_at)),
        upper(slot.load(op.upper + slot.box_at)),
        pace(op.pace(slot.tile)) {}

  // Returns the unit that this tile's sums alone would give.
  __device__ T follow(const AttackStep<T>& op) {
    const Quad<T> gradient = slot.load(op.gradient + slot.at);
    Quad<T> sizes, moves;
    for (int i = 0; i < 4; ++i) {
      trend[i] = pace.follow(trend[i], gradient[i], upper[i] - lower[i]);
      sizes[i] = std::fabs(trend[i]);
      moves[i] = T(trend[i] != 0);
    }
    slot.store(op.trend + slot.at, trend);
    const double magnitude = tile_sum(slot, sizes, op.magnitude[slot.tile.index]);
    return unit_of_trend<T>(magnitude, tile_sum(slot, moves, op.moving[slot.tile.index]));
  }

  __device__ void draw(const AttackStep<T>& op, T unit) const {
    Quad<T> drawn = uniforms<T>(op.counter[slot.tile.row], slot.quad());
    for (int i = 0; i < 4; ++i) {
      drawn[i] = attack_draw(trend[i] / unit, pace, drawn[i], lower[i], upper[i]);
    }
    slot.store(op.position + slot.at, drawn);
  }
};

template <class T>
QNORM_KERNEL attack_step_kernel(const AttackStep<T> op) {
  Climb<T> climb(op);
  const T unit = climb.follow(op);
  climb.draw(op, unit);
}

template <class T>
QNORM_KERNEL attack_follow_kernel(const AttackStep<T> op) {
  Climb<T>(op).follow(op);
}

template <class T>
QNORM_KERNEL attack_draw_kernel(const AttackStep<T> op) {
  const Climb<T> climb(op);
  const double magnitude = row_sum(op.magnitude, op.shape, climb.slot.tile.row);
  const double moving = row_sum(op.moving, op.shape, climb.slot.tile.row);
  climb.draw(op, unit_of_trend<T>(magnitude, moving));
}

template <class T>
void attack_step(const AttackStep<T>& op, const Context& context) {
  launch_around_row_sum(attack_step_kernel<T>, attack_follow_kernel<T>, attack_draw_kernel<T>, op,
                        context);
}

QNORM_REGISTER(cuda, attack_step);

}  // namespace qnorm::cuda

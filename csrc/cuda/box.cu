// Uniform draws and the projected PGD step: a block a tile, four coordinates a thread.
#include "math/box.h"

#include "cuda/launch.cuh"

namespace qnorm::cuda {

template <class T>
QNORM_KERNEL box_uniform_kernel(const BoxUniform<T> op) {
  const Slot slot(op.shape);
  const Quad<T> lower = slot.load(op.lower + slot.box_at),
                upper = slot.load(op.upper + slot.box_at);
  Quad<T> point = uniforms<T>(op.counter[slot.tile.row], slot.quad());
  for (int i = 0; i < 4; ++i) point[i] = point_in_interval(point[i], lower[i], upper[i]);
  slot.store(op.position + slot.at, point);
}

template <class T>
QNORM_KERNEL pgd_step_kernel(const PgdStep<T> op) {
  const Slot slot(op.shape);
  const Quad<T> lower = slot.load(op.lower + slot.box_at),
                upper = slot.load(op.upper + slot.box_at);
  const Quad<T> gradient = slot.load(op.gradient + slot.at);
  const Quad<T> stride = slot.load(op.stride_of(slot.tile) + slot.coordinate);
  Quad<T> point = slot.load(op.position + slot.at);
  for (int i = 0; i < 4; ++i) {
    point[i] = signed_step(point[i], gradient[i], lower[i], upper[i], stride[i]);
  }
  slot.store(op.position + slot.at, point);
}

template <class T>
void box_uniform(const BoxUniform<T>& op, const Context& context) {
  launch(box_uniform_kernel<T>, op.shape.tiles(), op, context);
}

template <class T>
void pgd_step(const PgdStep<T>& op, const Context& context) {
  launch(pgd_step_kernel<T>, op.shape.tiles(), op, context);
}

QNORM_REGISTER(cuda, box_uniform);
QNORM_REGISTER(cuda, pgd_step);

}  // namespace qnorm::cuda

// Uniform draws and the projected PGD step.
#include "math/box.h"

#include "cpu/noise.h"

namespace qnorm::cpu {

template <class T>
void box_uniform(const BoxUniform<T>& op, const Context& context) {
  for_each_tile(op.shape, context, [&](const Tile tile) {
    const TileBits bits(op.counter[tile.row], tile);
    const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
    T* position = op.position + tile.at;
#pragma omp simd
    for (int i = 0; i < tile.count; ++i) {
      position[i] = point_in_interval(to_uniform<T>(bits[i]), lower[i], upper[i]);
    }
  });
}

template <class T>
void pgd_step(const PgdStep<T>& op, const Context& context) {
  for_each_tile(op.shape, context, [&](const Tile tile) {
    const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
    const T *gradient = op.gradient + tile.at, *stride = op.stride_of(tile) + tile.begin;
    T* position = op.position + tile.at;
#pragma omp simd
    for (int i = 0; i < tile.count; ++i) {
      position[i] = signed_step(position[i], gradient[i], lower[i], upper[i], stride[i]);
    }
  });
}

QNORM_REGISTER(cpu, box_uniform);
QNORM_REGISTER(cpu, pgd_step);

}  // namespace qnorm::cpu

// The attack's step in a box.
#include "math/attack.h"

#include "cpu/noise.h"

namespace qnorm::cpu {

template <class T>
void follow_gradient(const AttackStep<T>& op, const Tile tile) {
  const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
  const T* gradient = op.gradient + tile.at;
  const Pace<T> pace = op.pace(tile);
  T* trend = op.trend + tile.at;
  QNORM_INDEPENDENT
  for (int i = 0; i < tile.count; ++i) {
    trend[i] = pace.follow(trend[i], gradient[i], upper[i] - lower[i]);
  }
  op.magnitude[tile.index] = tile_sum(tile, [&](int i) { return std::fabs(trend[i]); });
  op.moving[tile.index] = tile_sum(tile, [&](int i) { return int(trend[i] != 0); });
}

template <class T>
void draw_from_trend(const AttackStep<T>& op, const Tile tile) {
  const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
  const T* trend = op.trend + tile.at;
  const T unit = unit_of_trend<T>(row_sum(op.magnitude, op.shape, tile.row),
                                  row_sum(op.moving, op.shape, tile.row));
  const Pace<T> pace = op.pace(tile);
  const TileBits bits(op.counter[tile.row], tile);
  T* position = op.position + tile.at;
  QNORM_INDEPENDENT
  for (int i = 0; i < tile.count; ++i) {
    position[i] = attack_draw(trend[i] / unit, pace, to_uniform<T>(bits[i]), lower[i], upper[i]);
  }
}

template <class T>
void attack_step(const AttackStep<T>& op, const Context& context) {
  for_each_tile(op.shape, context, [&](const Tile tile) { follow_gradient(op, tile); });
  for_each_tile(op.shape, context, [&](const Tile tile) { draw_from_trend(op, tile); });
}

QNORM_REGISTER(cpu, attack_step);

}  // namespace qnorm::cpu

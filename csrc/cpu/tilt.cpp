// The tilt's draw, density and fitting step.
#include "math/tilt.h"

#include "cpu/noise.h"

namespace qnorm::cpu {

template <class T>
void tilt_draw(const TiltDraw<T>& op, const Context& context) {
  for_each_tile(op.shape, context, [&](const Tile tile) {
    const TileBits bits(op.counter[tile.row], tile);
    const uint32_t point = uint32_t(op.point[tile.row]), points = uint32_t(op.points);
    const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
    const T* tilt = op.tilt_of(tile) + tile.begin;
    T* position = op.position + tile.at;
    QNORM_INDEPENDENT
    for (int i = 0; i < tile.count; ++i) {
      const T uniform = to_uniform<T>(on_lattice(bits[i], point, points));
      position[i] = draw_from(Tilt<T>(tilt[i]), uniform, lower[i], upper[i]);
    }
  });
}

template <class T>
void tilt_log_density(const TiltLogDensity<T>& op, const Context& context) {
  for_each_tile(op.shape, context, [&](const Tile tile) {
    const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
    const T* tilt = op.tilts + tile.at;
    T at_wall[kTileSize];
    for (int i = 0; i < tile.count; ++i) at_wall[i] = Tilt<T>(tilt[i]).log_density(0);
    for (int64_t draw = 0; draw < op.draws; ++draw) {
      const T* position = op.draw_of(tile, draw) + tile.begin;
      T sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int i = 0; i < tile.count; ++i) {
        sum += at_wall[i] - std::fabs(tilt[i]) * depth_of(position[i], tilt[i], lower[i], upper[i]);
      }
      op.result(tile, draw) = sum;
    }
  });
}

template <class T>
void measure_step(const TiltUpdate<T>& op, const Tile tile) {
  const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
  const T *tilt = op.tilt + tile.at, *gradient = op.gradient + tile.at;
  const T power = op.power[tile.row], rate = op.rate[tile.row];
  // The draw is not needed again, so it gives way to the step.
  T* position = op.position + tile.at;
  T log_density[kTileSize], level[kTileSize];
  QNORM_INDEPENDENT
  for (int i = 0; i < tile.count; ++i) {
    const FitTerms<T> terms(tilt[i], position[i], gradient[i], lower[i], upper[i], power, rate);
    log_density[i] = terms.log_density;
    level[i] = terms.pull * terms.u;
    position[i] = terms.step;
  }
  op.log_density[tile.index] = tile_sum(tile, [&](int i) { return log_density[i]; });
  op.gain[tile.index] = -tile_sum(tile, [&](int i) { return double(level[i]); });
  op.step_squares[tile.index] = tile_sum(tile, [&](int i) { return position[i] * position[i]; });
  op.tilt_squares[tile.index] = tile_sum(tile, [&](int i) { return tilt[i] * tilt[i]; });
}

template <class T>
void take_step(const TiltUpdate<T>& op, const Tile tile) {
  const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
  const T *gradient = op.gradient + tile.at, power = op.power[tile.row], rate = op.rate[tile.row];
  const T capped = capped_rate<T>(rate, row_sum(op.step_squares, op.shape, tile.row),
                                  row_sum(op.tilt_squares, op.shape, tile.row), op.shape.size);
  const TileBits bits(op.counter[tile.row], tile);
  T *tilt = op.tilt + tile.at, *position = op.position + tile.at;
  T level[kTileSize], divergence[kTileSize];
  QNORM_INDEPENDENT
  for (int i = 0; i < tile.count; ++i) {
    const T low = lower[i], high = upper[i];
    const Tilt<T> next(tilt[i] + capped * position[i]);
    tilt[i] = next.a;
    position[i] = draw_from(next, to_uniform<T>(bits[i]), low, high);
    level[i] = scaled_gradient(gradient[i], power, low, high) * next.mean();
    divergence[i] = next.log_density(next.mean_depth());
  }
  op.gain[tile.index] += tile_sum(tile, [&](int i) { return double(level[i]); });
  op.divergence[tile.index] = tile_sum(tile, [&](int i) { return divergence[i]; });
}

template <class T>
void tilt_update(const TiltUpdate<T>& op, const Context& context) {
  for_each_tile(op.shape, context, [&](const Tile tile) { measure_step(op, tile); });
  for_each_tile(op.shape, context, [&](const Tile tile) { take_step(op, tile); });
}

QNORM_REGISTER(cpu, tilt_draw);
QNORM_REGISTER(cpu, tilt_log_density);
QNORM_REGISTER(cpu, tilt_update);

}  // namespace qnorm::cpu

// The tilt's draw, density and fitting step.
#include "math/tilt.h"

#include "cpu/phases.h"
#include "math/records.h"

namespace qnorm::cpu {

// A tile's tilts. The work is done in several short loops, because a processor can overlap their
// turns, whereas one long chain of dependent operations leaves most of it idle.
template <class T>
struct TileTilts {
  const T* a = nullptr;
  T rate[kTileSize], far[kTileSize], mass[kTileSize];

  TileTilts() {}
  TileTilts(const T* tilts, const Tile& tile) { load(tilts, tile); }

  void load(const T* tilts, const Tile& tile) {
    a = tilts;
    for (int i = 0; i < tile.count; ++i) rate[i] = Tilt<T>::rate_of(a[i]);
    for (int i = 0; i < tile.count; ++i) {
      const Decay<T> across = decay_after(2 * rate[i]);
      far[i] = across.left, mass[i] = across.lost;
    }
  }

  Tilt<T> operator[](int i) const { return {a[i], rate[i], {far[i], mass[i]}}; }

  template <class Bits>
  void draw(T* position, const Bits& bits, const T* lower, const T* upper, const Tile& tile) const {
    T left[kTileSize], lost[kTileSize];
    for (int i = 0; i < tile.count; ++i) {
      const T uniform = to_uniform<T>(bits[i]);
      const Decay<T> decay = (*this)[i].decay_at(uniform, 1 - uniform);
      left[i] = decay.left, lost[i] = decay.lost;
    }
    for (int i = 0; i < tile.count; ++i) left[i] = time_of<T>({left[i], lost[i]});
    QNORM_INDEPENDENT
    for (int i = 0; i < tile.count; ++i) {
      position[i] = position_at(left[i] / rate[i], a[i], lower[i], upper[i]);
    }
  }
};

// A task takes a few neighbouring draws, which mostly come from the same tilt.
template <class T>
void tilt_draw(const TiltDraw<T>& op, const Context& context) {
  constexpr int64_t kDraws = 8;
  const Shape shape = op.shape,
              groups{shape.examples, (shape.draws + kDraws - 1) / kDraws, shape.size};
  parallel_for(groups.tiles(), shape.rows() * shape.size, context, [&](int64_t index) {
    const Tile group = groups.tile(uint32_t(index));
    const int64_t first = group.row % groups.draws * kDraws;
    TileTilts<T> tilts;
    for (int64_t draw = first; draw < smaller(first + kDraws, shape.draws); ++draw) {
      const int64_t row = group.example * shape.draws + draw;
      const Tile tile = shape.tile(uint32_t(row * shape.row_tiles() + group.begin / kTileSize));
      TileBits bits(op.counter[row], tile);
      const uint32_t point = uint32_t(op.point[row]), points = uint32_t(op.points);
      for (int i = 0; i < (point ? tile.count : 0); ++i) {
        bits.words[i] = on_lattice(bits[i], point, points);
      }
      if (const T* a = op.tilt_of(tile) + tile.begin; a != tilts.a) tilts.load(a, tile);
      tilts.draw(op.position + tile.at, bits, op.lower + tile.box_at, op.upper + tile.box_at, tile);
    }
  });
}

// The log-density falls linearly from the wall that a tilt favours.
template <class T>
void tilt_log_density(const TiltLogDensity<T>& op, const Context& context) {
  for_each_tile(op.shape, context, [&](const Tile tile) {
    const T *lower = op.lower + tile.box_at, *upper = op.upper + tile.box_at;
    const T* tilt = op.tilts + tile.at;
    T at_wall[kTileSize], wall[kTileSize], slope[kTileSize];
    for (int i = 0; i < tile.count; ++i) at_wall[i] = Tilt<T>(tilt[i]).log_density(0);
    for (int i = 0; i < tile.count; ++i) {
      const T low = lower[i], high = upper[i], steepness = 2 * tilt[i] / (high - low);
      wall[i] = tilt[i] < 0 ? low : high;
      slope[i] = high > low ? clamp(steepness, T(-1e38), T(1e38)) : T(0);
    }
    for (int64_t draw = 0; draw < op.draws; ++draw) {
      const T* position = op.draw_of(tile, draw) + tile.begin;
      op.result(tile, draw) =
          tile_sum(tile, [&](int i) { return at_wall[i] + slope[i] * (position[i] - wall[i]); });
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
  const TileTilts<T> old(tilt, tile);
  T depth[kTileSize], level[kTileSize], pull[kTileSize];
  for (int i = 0; i < tile.count; ++i) {
    depth[i] = depth_of(position[i], tilt[i], lower[i], upper[i]);
    pull[i] = scaled_gradient(gradient[i], power, lower[i], upper[i]);
    level[i] = pull[i] * old[i].sign() * (1 - depth[i]);
  }
  op.gain[tile.index] = -tile_sum(tile, [&](int i) { return double(level[i]); });
  for (int i = 0; i < tile.count; ++i) level[i] = old[i].log_density(depth[i]);
  op.log_density[tile.index] = tile_sum(tile, [&](int i) { return level[i]; });
  for (int i = 0; i < tile.count; ++i) level[i] = old[i].far_over(depth[i]);
  QNORM_INDEPENDENT
  for (int i = 0; i < tile.count; ++i) {
    position[i] = (pull[i] - tilt[i]) * old[i].stein_weight(depth[i], rate, level[i]);
  }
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
  for (int i = 0; i < tile.count; ++i) tilt[i] += capped * position[i];
  const TileTilts<T> next(tilt, tile);
  next.draw(position, bits, lower, upper, tile);
  T level[kTileSize], divergence[kTileSize];
  for (int i = 0; i < tile.count; ++i) {
    divergence[i] = next[i].mean_depth();
    level[i] = scaled_gradient(gradient[i], power, lower[i], upper[i]) * next[i].mean();
  }
  for (int i = 0; i < tile.count; ++i) divergence[i] = next[i].log_density(divergence[i]);
  op.gain[tile.index] += tile_sum(tile, [&](int i) { return double(level[i]); });
  op.divergence[tile.index] = tile_sum(tile, [&](int i) { return divergence[i]; });
}

template <class T>
void tilt_update(const TiltUpdate<T>& op, const Context& context) {
  for_each_tile(op.shape, context, [&](const Tile tile) { measure_step(op, tile); });
  for_each_tile(op.shape, context, [&](const Tile tile) { take_step(op, tile); });
}

template <class T>
void fit_step(const FitStep<T>& op, const Context& context) {
  run_phases(op.record, context);
  tilt_update(op.update(), context);
}

QNORM_REGISTER(cpu, fit_step);
QNORM_REGISTER(cpu, tilt_draw);
QNORM_REGISTER(cpu, tilt_log_density);
QNORM_REGISTER(cpu, tilt_update);

}  // namespace qnorm::cpu

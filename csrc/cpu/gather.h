// Fills one tile of a warped image: the taps are found once, vectorised, and serve every channel.
#pragma once

#include "cpu/parallel.h"
#include "math/warp.h"

namespace qnorm::cpu {

template <class T, class Map>
void gather(const Map map, const Images& out, const Tile& tile, T* warped, const T* images,
            int64_t source_pixels) {
  int32_t at[4][kTileSize];
  T weight[4][kTileSize];
  const int32_t width = int32_t(out.width);
  const int32_t top = int32_t(tile.begin / width), left = int32_t(tile.begin % width);
  // One loop over the tile, since rows can be too short for vectors. A tile has few enough rows
  // for floats to count them exactly, where integer division would not vectorise.
  const int32_t to_edge = std::min(width - left, kTileSize), span = std::min(width, kTileSize);
  const float per_pixel = 1.0f / float(span);
  for (int i = 0; i < tile.count; ++i) {
    const int32_t down = int32_t((float(i - to_edge + span) + 0.5f) * per_pixel);
    const Taps<T> taps = map(top + down, left + i - down * width);
    for (int tap = 0; tap < 4; ++tap) {
      at[tap][i] = taps.at[tap];
      weight[tap][i] = taps.weight[tap];
    }
  }
  for (int64_t channel = 0; channel < out.channels; ++channel) {
    const T* source = images + (tile.example * out.channels + channel) * source_pixels;
    T* result = warped + (tile.row * out.channels + channel) * out.pixels() + tile.begin;
    QNORM_INDEPENDENT
    for (int i = 0; i < tile.count; ++i) {
      result[i] = weight[0][i] * source[at[0][i]] + weight[1][i] * source[at[1][i]] +
                  weight[2][i] * source[at[2][i]] + weight[3][i] * source[at[3][i]];
    }
  }
}

}  // namespace qnorm::cpu

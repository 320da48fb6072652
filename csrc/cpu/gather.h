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
  int32_t row = int32_t(tile.begin / width), column = int32_t(tile.begin % width);
  for (int done = 0; done < tile.count; ++row, column = 0) {
    const int run = std::min(width - column, tile.count - done);
    for (int i = 0; i < run; ++i) {
      const Taps<T> taps = map(row, column + i);
      for (int tap = 0; tap < 4; ++tap) {
        at[tap][done + i] = taps.at[tap];
        weight[tap][done + i] = taps.weight[tap];
      }
    }
    done += run;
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

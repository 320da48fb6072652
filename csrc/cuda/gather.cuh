// Fills a thread's four pixels of a warped image. Their taps stay in registers for every channel,
// and the source, which all of an image's draws share, stays in cache.
#pragma once

#include "cuda/launch.cuh"
#include "math/warp.h"

namespace qnorm::cuda {

template <class T, class Map>
__device__ void gather(const Map& map, const Images& out, const Slot& slot, T* warped,
                       const T* images, int64_t source_pixels) {
  if (slot.count == 0) return;
  Taps<T> taps[4];
  for (int i = 0; i < 4; ++i) {
    const uint32_t pixel = uint32_t(slot.coordinate) + i, width = uint32_t(out.width);
    taps[i] = map(int32_t(pixel / width), int32_t(pixel % width));
  }
  for (int64_t channel = 0; channel < out.channels; ++channel) {
    const T* source = images + (slot.tile.example * out.channels + channel) * source_pixels;
    Quad<T> values{};
    for (int i = 0; i < 4; ++i) {
      for (int tap = 0; tap < 4; ++tap) values[i] += taps[i].weight[tap] * source[taps[i].at[tap]];
    }
    slot.store(warped + (slot.tile.row * out.channels + channel) * out.pixels() + slot.coordinate,
               values);
  }
}

}  // namespace qnorm::cuda

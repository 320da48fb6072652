// How a (B, K, D) tensor is cut up: B examples, K draws of each, D coordinates in tiles.
// A tile is one CUDA block or one CPU task, so two ImageNet images make 294 of them.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define QNORM_INLINE __host__ __device__ __forceinline__
#else
#define QNORM_INLINE inline __attribute__((always_inline))
#endif

// Names the fields that Python fills, in the order of the twin's parameters. They follow the sizes.
#define QNORM_ARGUMENTS(...) QNORM_EXPANDED_ARGUMENTS(__VA_ARGS__)
#define QNORM_EXPANDED_ARGUMENTS(...) \
  template <class Fill>               \
  void fill_arguments(Fill fill) {    \
    fill(__VA_ARGS__);                \
  }                                   \
  static constexpr const char* kArguments = #__VA_ARGS__

namespace qnorm {

constexpr int kTileSize = 1024;  // TILE_SIZE in qnorm_cuda/ops/signature.py

struct Tile {
  int64_t index;    // among all tiles: the position in a (B, K, tiles) tensor
  int64_t row;      // position in a (B, K) tensor
  int64_t example;  // position in a (B,) tensor
  int64_t begin;    // the first coordinate
  int64_t at;       // of that coordinate in a (B, K, D) tensor
  int64_t box_at;   // of that coordinate in a (B, D) tensor
  int count;        // coordinates in the tile
};

struct Shape {
  int64_t examples, draws, size;

  QNORM_INLINE int64_t rows() const { return examples * draws; }
  QNORM_INLINE int64_t row_tiles() const { return (size + kTileSize - 1) / kTileSize; }
  QNORM_INLINE int64_t tiles() const { return rows() * row_tiles(); }

  // 32-bit division is several times cheaper on a GPU, and a grid has under 2^31 blocks.
  QNORM_INLINE Tile tile(uint32_t index) const {
    const int64_t row = index / uint32_t(row_tiles());
    const int64_t example = uint32_t(row) / uint32_t(draws);
    const int64_t begin = (index - row * row_tiles()) * kTileSize;
    const int count = int(size - begin < kTileSize ? size - begin : kTileSize);
    return {index, row, example, begin, row * size + begin, example * size + begin, count};
  }
};

}  // namespace qnorm

// Runs the kernels of math/phases.h: a tile's team is a block. A row that fits one block takes one
// launch, and a longer row takes one for each phase.
#pragma once

#include "cuda/reduce.cuh"
#include "math/phases.h"

namespace qnorm::cuda {

struct Team {
  Tile tile;
  int64_t row_tiles;

  __device__ bool leads() const { return threadIdx.x == 0; }
  __device__ void sync() const { __syncthreads(); }

  // A thread makes four neighbouring words but uses every 256th, so they pass through the block.
  __device__ const uint32_t* bits(const Counter& counter) const {
    __shared__ uint32_t words[kTileSize];
    const Quad<uint32_t> own = philox(counter, uint32_t(tile.begin / 4) + threadIdx.x);
    for (int i = 0; i < 4; ++i) words[4 * threadIdx.x + i] = own[i];
    __syncthreads();
    return words;
  }

  template <class Body>
  __device__ void each(int begin, int end, const Body body) const {
    for (int i = begin + int(threadIdx.x); i < end; i += kThreads) body(i);
  }

  template <class Body>
  __device__ void each(const Body body) const {
    each(0, tile.count, body);
  }

  template <class Term>
  __device__ double sum(int count, const Term term) const {
    double own = 0;
    each(0, count, [&](int i) { own += term(i); });
    return block_sum(own);
  }

  template <class Term>
  __device__ auto largest(int count, const Term term) const {
    decltype(term(0)) own = -kInfinity;
    each(0, count, [&](int i) { own = larger(term(i), own); });
    return block_max(own);
  }

  template <class Term>
  __device__ void post(double* sums, int slot, const Term term) const {
    const double found = sum(tile.count, term);
    if (leads()) sums[tile.index * kSlots + slot] = found;
  }

  __device__ double total(const double* sums, int slot = 0, int slots = 1) const {
    const double* first = sums + tile.row * row_tiles * slots + slot;
    if (row_tiles == 1) return *first;
    return sum(int(row_tiles), [&](int i) { return first[int64_t(i) * slots]; });
  }

  __device__ double posted(const double* sums, int slot) const { return total(sums, slot, kSlots); }
};

template <class Op>
struct SomePhases {
  Op op;
  Phases phases;
};

// Left to choose how many blocks share a multiprocessor, ptxas spills registers to fit in more.
template <class T, template <class> class Op>
__global__ void __launch_bounds__(kThreads, 3) phases_kernel(const SomePhases<Op<T>> some) {
  const Shape shape = some.op.tiles();
  const Team team{shape.tile(blockIdx.x), shape.row_tiles()};
  for (int phase = some.phases.first; phase <= some.phases.last; ++phase) {
    some.op.run(team, phase);
    __syncthreads();
  }
}

template <class T, template <class> class Op>
void run_phases(const Op<T>& op, const Context& context) {
  const Shape shape = op.tiles();
  const Phases phases = op.phases();
  const int together = shape.row_tiles() == 1 ? phases.last - phases.first + 1 : 1;
  for (int first = phases.first; first <= phases.last; first += together) {
    const SomePhases<Op<T>> some{op, {first, first + together - 1}};
    launch(phases_kernel<T, Op>, shape.tiles(), some, context);
  }
}

}  // namespace qnorm::cuda

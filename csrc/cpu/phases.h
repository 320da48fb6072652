// Runs the kernels of math/phases.h: a tile's team is one thread's vector lanes.
#pragma once

#include "cpu/noise.h"
#include "math/phases.h"

namespace qnorm::cpu {

struct Team {
  Tile tile;
  int64_t row_tiles;

  bool leads() const { return true; }
  void sync() const {}
  TileBits bits(const Counter& counter) const { return {counter, tile}; }

  template <class Body>
  void each(int begin, int end, const Body body) const {
    QNORM_INDEPENDENT
    for (int i = begin; i < end; ++i) body(i);
  }

  template <class Body>
  void each(const Body body) const {
    each(0, tile.count, body);
  }

  template <class Term>
  double sum(int count, const Term term) const {
    double total = 0;
    in_batches(count, term, [&](const auto* terms, int size) {
#pragma omp simd reduction(+ : total)
      for (int i = 0; i < size; ++i) total += terms[i];
    });
    return total;
  }

  template <class Term>
  auto largest(int count, const Term term) const {
    decltype(term(0)) peak = -kInfinity;
    in_batches(count, term, [&](const auto* terms, int size) {
#pragma omp simd reduction(max : peak)
      for (int i = 0; i < size; ++i) peak = larger(terms[i], peak);
    });
    return peak;
  }

  // Terms are made in a loop of their own, since one that also reduces them may not vectorise.
  template <class Term, class Reduce>
  void in_batches(int count, const Term term, const Reduce reduce) const {
    decltype(term(0)) terms[kTileSize];
    for (int first = 0; first < count; first += kTileSize) {
      const int size = smaller(count - first, kTileSize);
      each(0, size, [&](int i) { terms[i] = term(first + i); });
      reduce(terms, size);
    }
  }

  template <class Term>
  void post(double* sums, int slot, const Term term) const {
    sums[tile.index * kSlots + slot] = sum(tile.count, term);
  }

  double total(const double* sums, int slot = 0, int slots = 1) const {
    double found = 0;
    for (int64_t i = 0; i < row_tiles; ++i)
      found += sums[(tile.row * row_tiles + i) * slots + slot];
    return found;
  }

  double posted(const double* sums, int slot) const { return total(sums, slot, kSlots); }
};

template <class Op>
void run_phases(const Op& op, const Context& context) {
  const Shape shape = op.tiles();
  const Phases phases = op.phases();
  // A row of one tile waits for no other, so it runs all its phases while it is in cache.
  const int together = shape.row_tiles() == 1 ? phases.last - phases.first + 1 : 1;
  for (int first = phases.first; first <= phases.last; first += together) {
    for_each_tile(shape, context, [&](const Tile tile) {
      const Team team{tile, shape.row_tiles()};
      for (int phase = first; phase < first + together; ++phase) op.run(team, phase);
    });
  }
}

}  // namespace qnorm::cpu

// A kernel that is written once for host and device, as phases that each work on one tile.
//
// Its struct has `tiles()`, the rows to cut up; `phases()`; and `run(team, phase)`. A phase sees
// the sums that earlier ones posted for the whole row. The team, in cpu/phases.h or
// cuda/phases.cuh, is whatever works on a tile:
//
//   each(body), each(begin, end, body)   calls body(i) for the tile's coordinates, or some of them
//   sum(count, term)                     the sum of term(i), as a double
//   largest(count, term)                 the largest term(i) that is a number, or -infinity
//   post(sums, slot, term)               leaves the tile's sum in a workspace
//   posted(sums, slot), total(by_tile)   the row's sum of what an earlier phase left
//   bits(counter)                        the tile's random words, by coordinate
//   sync()                               lets each member see what the others have written
//   leads()                              true for the one member that writes a tile's results
#pragma once

#include "math/random.h"

#ifdef __CUDACC__
#define QNORM_PHASE __device__ __forceinline__
#else
#define QNORM_PHASE inline
#endif

namespace qnorm {

constexpr int kSlots = 10;  // sums that a workspace holds for each tile: SLOTS in ops/tiles.py

struct Phases {
  int first, last;
};

// A figure of a whole row goes in its first tile, so that the tiles still add up to it.
template <class Team>
QNORM_PHASE void set_row(const Team& team, double* by_tile, double value) {
  if (team.leads()) by_tile[team.tile.index] = team.tile.begin ? 0 : value;
}

// As a phase of its own, so that every tile of the row has read the counter by then.
template <class Team>
QNORM_PHASE void advance(const Team& team, Counter* counter) {
  if (team.leads() && team.tile.begin == 0) counter[team.tile.row].step += 1;
}

}  // namespace qnorm

// For a struct whose `run_row(row)` is all the work of one row.
#define QNORM_EACH_ROW(examples, draws)                                 \
  template <class Team>                                                 \
  QNORM_PHASE void run(const Team& team, int) const {                   \
    team.each([&](int i) { run_row(team.tile.begin + i); });            \
  }                                                                     \
  QNORM_INLINE Phases phases() const { return {0, 0}; }                 \
  QNORM_INLINE Shape tiles() const { return {1, 1, examples * draws}; } \
  static_assert(true)

// In the namespace of a device, makes a struct of phases the kernel of this name.
#define QNORM_REGISTER_PHASES(device, name, Op)        \
  template <class T>                                   \
  void name(const Op<T>& op, const Context& context) { \
    run_phases(op, context);                           \
  }                                                    \
  QNORM_REGISTER(device, name)

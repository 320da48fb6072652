// A Metropolis-Hastings step in the unit cube, alone or with the paper's transform of its proposal.
#include "math/walk.h"

#include "cpu/gather.h"

namespace qnorm::cpu {

template <class T>
void walk_step(const WalkStep<T>& op, const Context& context) {
  const int64_t rows = op.examples * op.draws;
  constexpr int64_t kCost = 32;  // of a scalar normal in double, in elements of a vector loop
  parallel_for(rows, rows * op.dimensions * kCost, context,
               [&](int64_t row) { op.chains.step(row, row, op.dimensions, true); });
}

template <class T>
void spatial_step(const SpatialStep<T>& op, const Context& context) {
  for_each_tile(op.out.shape(), context, [&](const Tile tile) {
    gather(SpatialMap<T>(op, op.step(tile)), op.out, tile, op.warped, op.images, op.out.pixels());
  });
}

QNORM_REGISTER(cpu, walk_step);
QNORM_REGISTER(cpu, spatial_step);

}  // namespace qnorm::cpu

// The q-norm reduction, and the pooling of replicates. A tile stays in cache while every q is
// summed.
#include "math/qnorm.h"

#include "cpu/phases.h"

namespace qnorm::cpu {

template <class T>
void sum_tile(const QnormAccumulate<T>& op, const Tile tile) {
  const T* log_loss = op.log_loss + tile.at;
  T peak = T(-kInfinity);
#pragma omp simd reduction(max : peak)
  for (int i = 0; i < tile.count; ++i) peak = larger(log_loss[i], peak);
  for (int64_t power = 0; power < op.powers; ++power) {
    const T q = T(op.q[power]);
    const T mass =
        tile_sum(tile, [&](int i) { return share_of_peak(nan_to_lowest(log_loss[i]), peak, q); });
    op.tile_sum(tile, power) = {peak, mass};
  }
}

template <class T>
void qnorm_accumulate(const QnormAccumulate<T>& op, const Context& context) {
  for_each_tile(op.shape(), context, [&](const Tile tile) { sum_tile(op, tile); });
  const int64_t tiles = op.shape().row_tiles(), sums = op.examples * op.powers;
  parallel_for(sums, sums * tiles, context, [&](int64_t index) {
    const PowerSum* parts = op.tile_sums + index * tiles;
    const double q = op.q[index % op.powers];
    double peak = op.sums[index].peak;
    for (int64_t i = 0; i < tiles; ++i) peak = larger(parts[i].peak, peak);
    double mass = mass_at_peak(op.sums[index], peak, q);
    for (int64_t i = 0; i < tiles; ++i) mass += mass_at_peak(parts[i], peak, q);
    op.sums[index] = {peak, mass};
  });
}

QNORM_REGISTER(cpu, qnorm_accumulate);
QNORM_REGISTER_PHASES(cpu, jackknife_replicates, JackknifeReplicates);

}  // namespace qnorm::cpu

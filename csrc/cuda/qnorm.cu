// The q-norm reduction, and the pooling of replicates. A block reads its tile once and sums it for
// every q from registers. A second launch folds the tiles into the running sums, a block for each
// sum.
#include "math/qnorm.h"

#include "cuda/phases.cuh"

namespace qnorm::cuda {

template <class T>
QNORM_KERNEL qnorm_tile_kernel(const QnormAccumulate<T> op) {
  const Slot slot(op.shape());
  const Quad<T> log_loss = slot.load(op.log_loss + slot.at);
  T peak = T(-kInfinity);
  for (int i = 0; i < 4; ++i) peak = i < slot.count ? larger(log_loss[i], peak) : peak;
  peak = block_max(peak);
  for (int64_t power = 0; power < op.powers; ++power) {
    const T q = T(op.q[power]);
    T shares = 0;
    for (int i = 0; i < 4; ++i) {
      shares += i < slot.count ? share_of_peak(nan_to_lowest(log_loss[i]), peak, q) : T(0);
    }
    const double mass = block_sum(double(shares));
    if (threadIdx.x == 0) op.tile_sum(slot.tile, power) = {peak, mass};
  }
}

template <class T>
QNORM_KERNEL qnorm_merge_kernel(const QnormAccumulate<T> op) {
  const int64_t tiles = op.shape().row_tiles();
  const PowerSum* parts = op.tile_sums + blockIdx.x * tiles;
  const PowerSum before = op.sums[blockIdx.x];
  const double q = op.q[blockIdx.x % op.powers];
  double peak = before.peak, mass = 0;
  for (int64_t i = threadIdx.x; i < tiles; i += kThreads) peak = larger(parts[i].peak, peak);
  peak = block_max(peak);
  for (int64_t i = threadIdx.x; i < tiles; i += kThreads) mass += mass_at_peak(parts[i], peak, q);
  mass = block_sum(mass);
  if (threadIdx.x == 0) op.sums[blockIdx.x] = {peak, mass + mass_at_peak(before, peak, q)};
}

template <class T>
void qnorm_accumulate(const QnormAccumulate<T>& op, const Context& context) {
  launch(qnorm_tile_kernel<T>, op.shape().tiles(), op, context);
  launch(qnorm_merge_kernel<T>, op.examples * op.powers, op, context);
}

QNORM_REGISTER(cuda, qnorm_accumulate);
QNORM_REGISTER_PHASES(cuda, jackknife_replicates, JackknifeReplicates);

}  // namespace qnorm::cuda

// Keeps each example's worst input so far.
#include "math/worst.h"

#include "cpu/parallel.h"

namespace qnorm::cpu {

template <class T>
void keep_worst(const KeepWorst<T>& op, const Context& context) {
  for_each_tile(op.shape(), context, [&](const Tile tile) {
    const Worst<T> worst = find_worst(op, tile);
    if (worst.row >= 0) {
      std::copy_n(op.inputs + worst.row * op.size + tile.begin, tile.count,
                  op.worst_input + tile.at);
    }
    record_worst(op, tile, worst);
  });
}

QNORM_REGISTER(cpu, keep_worst);

}  // namespace qnorm::cpu

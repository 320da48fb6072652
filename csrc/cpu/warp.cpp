// The affine warp and the paper's transform.
#include "cpu/gather.h"
#include "math/affine.h"
#include "math/spatial.h"

namespace qnorm::cpu {

template <class T>
void affine_warp(const AffineWarp<T>& op, const Context& context) {
  with_affine_map(op, [&](auto kind) {
    using Map = typename decltype(kind)::Map;
    for_each_tile(op.out.shape(), context, [&](const Tile tile) {
      gather(Map(op, tile.row), op.out, tile, op.warped, op.images,
             op.source_height * op.source_width);
    });
  });
}

template <class T>
void spatial_warp(const SpatialWarp<T>& op, const Context& context) {
  for_each_tile(op.out.shape(), context, [&](const Tile tile) {
    const SpatialMap<T> map(op, op.cube + tile.row * kParameters);
    gather(map, op.out, tile, op.warped, op.images, op.out.pixels());
  });
}

QNORM_REGISTER(cpu, affine_warp);
QNORM_REGISTER(cpu, spatial_warp);

}  // namespace qnorm::cpu

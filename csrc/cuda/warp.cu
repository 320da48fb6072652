// The affine warp and the paper's transform: a block a tile of pixels, through all channels.
#include "cuda/gather.cuh"
#include "math/affine.h"
#include "math/spatial.h"

namespace qnorm::cuda {

template <class T, class Map>
QNORM_KERNEL affine_warp_kernel(const AffineWarp<T> op) {
  const Slot slot(op.out.shape());
  gather(Map(op, slot.tile.row), op.out, slot, op.warped, op.images,
         op.source_height * op.source_width);
}

template <class T>
QNORM_KERNEL spatial_warp_kernel(const SpatialWarp<T> op) {
  const Slot slot(op.out.shape());
  const SpatialMap<T> map(op, op.cube + slot.tile.row * kParameters);
  gather(map, op.out, slot, op.warped, op.images, op.out.pixels());
}

template <class T>
void affine_warp(const AffineWarp<T>& op, const Context& context) {
  with_affine_map(op, [&](auto kind) {
    launch(affine_warp_kernel<T, typename decltype(kind)::Map>, op.out.shape().tiles(), op,
           context);
  });
}

template <class T>
void spatial_warp(const SpatialWarp<T>& op, const Context& context) {
  launch(spatial_warp_kernel<T>, op.out.shape().tiles(), op, context);
}

QNORM_REGISTER(cuda, affine_warp);
QNORM_REGISTER(cuda, spatial_warp);

}  // namespace qnorm::cuda

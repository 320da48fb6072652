// A general affine warp, with the conventions of torch's grid_sample.
#pragma once

#include "math/warp.h"

namespace qnorm {

enum Padding : int64_t { kZeros, kBorder, kReflection };

template <class T>
struct AffineWarp {
  Images out;
  int64_t source_height, source_width;
  T* warped;
  const T *images, *theta;
  int64_t nearest, padding, align_corners;
  QNORM_ARGUMENTS(warped, images, theta, nearest, padding, align_corners);
};

// One axis of torch's affine_grid and grid_sample.
template <class T>
struct AffineAxis {
  T per_column, per_row, origin, last, overhang, margin;

  QNORM_INLINE AffineAxis(const AffineWarp<T>& op, const T* theta, int64_t size) {
    const auto extent = [&](int64_t n) { return T(n - (op.align_corners ? 1 : 0)) / 2; };
    // With aligned corners, torch puts a lone column or row at the centre.
    const T across = op.out.width > 1 ? theta[0] / extent(op.out.width) : T(0);
    const T down = op.out.height > 1 ? theta[1] / extent(op.out.height) : T(0);
    per_column = across * extent(size);
    per_row = down * extent(size);
    origin = theta[2] * extent(size) + T(size - 1) / 2;
    last = T(size - 1);
    overhang = op.align_corners ? T(0) : T(0.5);
    margin = op.padding == kZeros ? T(2) : T(0);
  }

  // `column` and `row` count from the centre of the output.
  template <bool kReflect, bool kNearest>
  QNORM_INLINE Pair<T> at(T column, T row) const {
    T x = origin + per_column * column + per_row * row;
    if (kReflect) x = fold(x + overhang, last + 2 * overhang) - overhang;
    x = clamp(x, -margin, last + margin);
    if (kNearest) x = std::nearbyint(x);
    const T low = std::floor(x), high = low + 1;
    const T low_kept = clamp(low, T(0), last), high_kept = clamp(high, T(0), last);
    const T low_weight = high - x, high_weight = x - low;
    return {int32_t(low_kept), int32_t(high_kept), low == low_kept ? low_weight : T(0),
            high == high_kept ? high_weight : T(0)};
  }
};

template <class T, bool kReflect, bool kNearest>
struct AffineMap {
  AffineAxis<T> x, y;
  T centre_column, centre_row;
  int32_t source_width;

  QNORM_INLINE AffineMap(const AffineWarp<T>& op, int64_t row)
      : x(op, op.theta + 6 * row, op.source_width),
        y(op, op.theta + 6 * row + 3, op.source_height),
        centre_column(T(op.out.width - 1) / 2),
        centre_row(T(op.out.height - 1) / 2),
        source_width(int32_t(op.source_width)) {}

  QNORM_INLINE Taps<T> operator()(int32_t row, int32_t column) const {
    const T across = T(column) - centre_column, down = T(row) - centre_row;
    return cross(y.template at<kReflect, kNearest>(across, down),
                 x.template at<kReflect, kNearest>(across, down), source_width);
  }
};

template <class T, bool kReflect, bool kNearest>
struct AffineKind {
  using Map = AffineMap<T, kReflect, kNearest>;
};

// Turns the options into a type, so that no pixel pays for a branch.
template <class T, class Run>
void with_affine_map(const AffineWarp<T>& op, const Run& run) {
  if (op.padding == kReflection) {
    op.nearest ? run(AffineKind<T, true, true>()) : run(AffineKind<T, true, false>());
  } else {
    op.nearest ? run(AffineKind<T, false, true>()) : run(AffineKind<T, false, false>());
  }
}

}  // namespace qnorm

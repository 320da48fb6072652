// The paper's transform, run backwards from an output pixel: crop, rotate, resize, flip and pad.
#pragma once

#include "math/warp.h"

namespace qnorm {

// The paper's transform has five parameters, each given as a fraction of its range.
enum Parameter { kFlip, kScale, kRotation, kLeft, kTop, kParameters };

struct Ranges {
  double flip_chance, least_scale, most_scale, least_degrees, most_degrees;
};

template <class T>
struct SpatialWarp {
  Images out;
  T* warped;
  const T* images;
  const double* cube;
  const Ranges* ranges;
  int64_t pad_height, pad_width;
  QNORM_ARGUMENTS(warped, images, cube, ranges, pad_height, pad_width);
};

// One axis of the paper's transform: `size` is padded, resized, and cropped back to `size`.
template <class T>
struct SpatialAxis {
  T last, pad, padded_last, resized_last, stretch, crop_start;  // the last from the centre
  bool flipped;

  QNORM_INLINE SpatialAxis(int64_t size, int64_t padding, double scale, double offset, bool flip) {
    const double padded = double(size + 2 * padding);
    const double resized = larger(std::floor(padded * scale), double(size)), slack = resized - size;
    last = T(size - 1);
    pad = T(padding);
    padded_last = T(padded - 1);
    resized_last = T(resized - 1);
    stretch = T(padded) / T(resized);
    crop_start = T(smaller(std::floor(offset * (slack + 1)), slack) - (resized - 1) / 2);
    flipped = flip;
  }

  QNORM_INLINE int32_t unpad(T index) const {
    return int32_t(fold((flipped ? padded_last - index : index) - pad, last));
  }

  // From a rotated coordinate, back through the rounding, the resize, the flip and the padding.
  QNORM_INLINE Pair<T> at(T from_centre) const {
    const T nearest = std::nearbyint(from_centre + resized_last / 2);
    const T kept = clamp(nearest, T(0), resized_last), inside = kept == nearest ? T(1) : T(0);
    const T x = larger(stretch * (kept + T(0.5)) - T(0.5), T(0)), low = std::floor(x);
    return {unpad(low), unpad(smaller(low + 1, padded_last)), inside * (1 - (x - low)),
            inside * (x - low)};
  }
};

template <class T>
struct SpatialMap {
  SpatialAxis<T> x, y;
  Direction<T> turn;
  int32_t width;

  QNORM_INLINE SpatialMap(const SpatialWarp<T>& op, const double* cube)
      : x(op.out.width, op.pad_width, scale(*op.ranges, cube), cube[kLeft],
          cube[kFlip] < op.ranges->flip_chance),
        y(op.out.height, op.pad_height, scale(*op.ranges, cube), cube[kTop], false),
        turn(direction(T(turns(*op.ranges, cube)))),
        width(int32_t(op.out.width)) {}

  static QNORM_INLINE double scale(const Ranges& ranges, const double* cube) {
    return ranges.least_scale + cube[kScale] * (ranges.most_scale - ranges.least_scale);
  }

  static QNORM_INLINE double turns(const Ranges& ranges, const double* cube) {
    const double span = ranges.most_degrees - ranges.least_degrees;
    const double whole = (ranges.least_degrees + cube[kRotation] * span) / 360;
    return whole - std::nearbyint(whole);
  }

  QNORM_INLINE Taps<T> operator()(int32_t row, int32_t column) const {
    const T across = T(column) + x.crop_start, down = T(row) + y.crop_start;
    return cross(y.at(turn.sin * across + turn.cos * down),
                 x.at(turn.cos * across - turn.sin * down), width);
  }
};

}  // namespace qnorm

// Warps. Each maps an output pixel to four weighted source pixels, which all channels share.
#pragma once

#include "math/scalar.h"

namespace qnorm {

template <class T>
struct Taps {
  int32_t at[4];  // within one channel, and always in range
  T weight[4];
};

// Two neighbours along one axis.
template <class T>
struct Pair {
  int32_t low, high;
  T low_weight, high_weight;
};

template <class T>
QNORM_INLINE Taps<T> cross(const Pair<T>& y, const Pair<T>& x, int32_t width) {
  return {{y.low * width + x.low, y.low * width + x.high, y.high * width + x.low,
           y.high * width + x.high},
          {y.low_weight * x.low_weight, y.low_weight * x.high_weight, y.high_weight * x.low_weight,
           y.high_weight * x.high_weight}};
}

// Folds x into [0, span] as mirrors at both ends would.
template <class T>
QNORM_INLINE T fold(T x, T span) {
  const T period = 2 * larger(span, T(1e-30));
  return clamp(std::fabs(x - period * std::nearbyint(x / period)), T(0), span);
}

// B images of C channels, each warped K ways.
struct Images {
  int64_t examples, draws, channels, height, width;

  QNORM_INLINE int64_t pixels() const { return height * width; }
  QNORM_INLINE Shape shape() const { return {examples, draws, pixels()}; }
};

enum Padding : int64_t { kZeros, kBorder, kReflection };

template <class T>
struct AffineWarp {
  Images out;
  int64_t source_height, source_width;
  T* warped;
  const T *images, *theta;
  int64_t nearest, padding, align_corners;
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

  template <class Op>
  QNORM_INLINE SpatialMap(const Op& op, const double* cube)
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

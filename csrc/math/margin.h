// A classifier's margins: how far a wrong class's logit lies above the label's.
#pragma once

#include <cfloat>

#include "math/scalar.h"

namespace qnorm {

template <class T>
struct ClassMargins {
  int64_t rows, classes;
  const T* logits;
  const int64_t *labels, *rivals;
  T *lead, *margin, *slope;
  QNORM_ARGUMENTS(logits, labels, rivals, lead, margin, slope);

  QNORM_INLINE int64_t label_of(int64_t row) const {
    return clamp(labels[row], int64_t(0), classes - 1);
  }

  QNORM_INLINE int64_t aim_of(int64_t row, int64_t leader) const {
    return rivals[row] < 0 ? leader : smaller(rivals[row], classes - 1);
  }

  // The leader is the first class of the highest rank. NaN ranks first, and the label last.
  QNORM_INLINE T rank(int64_t row, int64_t i, int64_t label) const {
    const T lowest = sizeof(T) == 4 ? T(-FLT_MAX) : T(-DBL_MAX);
    const T value = larger(smaller(logits[row * classes + i], T(kInfinity)), lowest);
    return i == label ? T(-kInfinity) : value;
  }

  QNORM_INLINE void write_margins(int64_t row, int64_t leader) const {
    const T* own = logits + row * classes;
    const int64_t label = label_of(row);
    const T gap = smaller(own[leader] - own[label], T(kInfinity));
    lead[row] = gap == 0 && leader < label ? T(sizeof(T) == 4 ? FLT_MIN : DBL_MIN) : gap;
    margin[row] = own[aim_of(row, leader)] - own[label];
  }
};

}  // namespace qnorm

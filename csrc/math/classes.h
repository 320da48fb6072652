// What is read from a classifier's logits. A team takes a row, which is short enough to stay in
// cache while it is read several times.
#pragma once

#include <cfloat>

#include "math/phases.h"

namespace qnorm {

template <class T>
struct LogLoss {
  T value;
  T slope;  // with respect to the margin
};

// With margin = logsumexp(rival logits) - true logit, the cross-entropy is softplus(margin), whose
// log stays accurate long after the loss itself has rounded to zero.
template <class T>
QNORM_INLINE LogLoss<T> log_loss_at(double margin) {
  if (margin < -40) return {T(margin), 1};
  const double loss = larger(margin, 0.0) + std::log1p(exp(-std::fabs(margin)));
  return {T(log(loss)), T(1 / (1 + exp(-margin)) / loss)};
}

// Returns the log-loss, and writes its gradient. A label out of range gives NaN.
template <class T, class Team>
QNORM_PHASE T cross_entropy_of(const Team& team, const T* logits, int classes, int64_t label,
                               T* gradient) {
  const int own = 0 <= label && label < classes ? int(label) : -1;
  const T peak = team.largest(classes, [=](int i) {
    const T logit = logits[i];
    return i == own ? T(-kInfinity) : logit;
  });
  team.each(0, classes, [=](int i) {
    const T share = share_of_peak(logits[i], peak);
    gradient[i] = i == own ? T(0) : share;
  });
  const double mass = team.sum(classes, [=](int i) { return gradient[i]; });
  const auto loss = log_loss_at<T>(own < 0 ? double(NAN) : double(peak) - logits[own] + log(mass));
  const T scale = T(loss.slope / mass);
  team.each(0, classes, [=](int i) {
    const T scaled = gradient[i] * scale;
    gradient[i] = i == own ? -loss.slope : scaled;
  });
  return loss.value;
}

template <class T>
struct LogCrossEntropy {
  int64_t rows, classes;
  const T* logits;
  const int64_t* labels;
  T *log_loss, *gradient;
  QNORM_ARGUMENTS(logits, labels, log_loss, gradient);

  QNORM_INLINE Shape tiles() const { return {rows, 1, 1}; }
  QNORM_INLINE Phases phases() const { return {0, 0}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int) const {
    const int64_t row = team.tile.row, at = row * classes;
    const T value = cross_entropy_of(team, logits + at, int(classes), labels[row], gradient + at);
    if (team.leads()) log_loss[row] = value;
  }
};

// How far the best wrong class's logit lies above the label's, and which class that is.
template <class T>
struct Lead {
  int leader;
  T gap;

  template <class Team>
  QNORM_PHASE Lead(const Team& team, const T* logits, int classes, int label) {
    // The leader is the first class of the highest rank. NaN ranks first, and the label last.
    const auto rank = [=](int i) {
      const T lowest = sizeof(T) == 4 ? T(-FLT_MAX) : T(-DBL_MAX);
      const T value = larger(smaller(logits[i], T(kInfinity)), lowest);
      return i == label ? T(-kInfinity) : value;
    };
    const T best = team.largest(classes, rank);
    leader = -int(team.largest(classes, [=](int i) { return -T(rank(i) == best ? i : classes); }));
    gap = smaller(logits[leader] - logits[label], T(kInfinity));
    if (gap == 0 && leader < label) gap = T(sizeof(T) == 4 ? FLT_MIN : DBL_MIN);
  }
};

template <class T>
struct ScoreClasses {
  int64_t rows, classes, examples, aims;
  T *kept, *score, *objective, *slope;
  int64_t* is_right;
  const T* logits;
  const int64_t *labels, *rivals;
  int64_t first, draws, by_margin;
  QNORM_ARGUMENTS(kept, score, objective, slope, is_right, logits, labels, rivals, first, draws,
                  by_margin);

  QNORM_INLINE Shape tiles() const { return {rows, 1, 1}; }
  QNORM_INLINE Phases phases() const { return {0, 0}; }

  template <class Team>
  QNORM_PHASE void run(const Team& team, int) const {
    const int64_t row = team.tile.row, place = larger(first + row, int64_t(0));
    const int64_t example = smaller(place / larger(draws, int64_t(1)), examples - 1);
    const int count = int(classes), label = int(clamp(labels[example], int64_t(0), classes - 1));
    const int64_t rival = smaller(rivals[smaller(place, aims - 1)], classes - 1);
    const T* own = logits + row * classes;
    T *copy = kept + row * classes, *gradient = slope + row * classes;
    team.each(0, count, [=](int i) { copy[i] = own[i]; });

    const Lead<T> lead(team, own, count, label);
    const T value = by_margin ? lead.gap : cross_entropy_of(team, own, count, label, gradient);
    LogLoss<T> aimed{value, 0};
    if (by_margin || rival >= 0) {
      const int aim = rival < 0 ? lead.leader : int(rival);
      const double margin = double(own[aim]) - own[label];
      aimed = by_margin ? LogLoss<T>{T(margin), 1} : log_loss_at<T>(margin);
      team.each(0, count, [=](int i) {
        gradient[i] = (i == aim ? aimed.slope : T(0)) - (i == label ? aimed.slope : T(0));
      });
    }
    if (!team.leads()) return;
    score[row] = value;
    objective[row] = aimed.value;
    is_right[row] = lead.gap <= 0;
  }
};

}  // namespace qnorm

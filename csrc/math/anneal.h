// HMC between a tilt and the target, in coordinates where the tilt is a standard normal.
//
// The normal's own dynamics are a rotation, which is exact at any step size and meets no wall. Only
// the residual, log-loss minus log-density / q, gives kicks. A trajectory is one step, and most of
// the momentum carries over to the next.
#pragma once

#include "math/hmc.h"
#include "math/tilt.h"

// The fields of `Chain` in qnorm_cuda/ops/anneal.py, and their order there.
#define QNORM_CHAIN_FIELDS                                                        \
  T *position, *slope, *proposal, *proposal_momentum, *latent, *momentum, *force; \
  const T* tilt;                                                                  \
  T *residual, *proposal_residual, *power, *pull, *persistence;                   \
  T *step_size, *temperature, *next_step_size, *next_temperature;                 \
  int64_t* accepted;                                                              \
  double *kinetic, *energy_change;                                                \
  Counter* counter
#define QNORM_CHAIN                                                                        \
  position, slope, proposal, proposal_momentum, latent, momentum, force, tilt, residual,   \
      proposal_residual, power, pull, persistence, step_size, temperature, next_step_size, \
      next_temperature, accepted, kinetic, energy_change, counter

namespace qnorm {

template <class T>
struct AnnealTurn {
  Shape shape;
  QNORM_CHAIN_FIELDS;
  const T *gradient, *lower, *upper;
  QNORM_ARGUMENTS(QNORM_CHAIN, gradient, lower, upper);

  QNORM_INLINE Levels<T> levels() const { return {residual, proposal_residual}; }
};

template <class T>
QNORM_INLINE T latent_force(T gradient, T slope, T a, T lower, T upper, T power, T pull) {
  return finite_or_zero((scaled_gradient(gradient, pull, lower, upper) - a / power) * slope);
}

template <class T>
QNORM_INLINE T kick_energy(T momentum, T kick) {
  return kick * (momentum + kick / 2);
}

// What is the same for every coordinate of a row's next step.
template <class T>
struct Stride {
  T impulse, cos, sin, kept, renewed;

  template <class Turn>
  QNORM_INLINE Stride(const Turn& op, int64_t row) {
    const Direction<T> turned = direction(op.next_step_size[row] / T(2 * kPi));
    impulse = op.next_step_size[row] * op.next_temperature[row] / 2;
    cos = turned.cos;
    sin = turned.sin;
    kept = op.persistence[row];
    renewed = std::sqrt(1 - kept * kept);
  }
};

// One coordinate's next proposal: refresh, half kick, rotate, and map to the model's input.
template <class T>
struct Departure {
  T momentum, energy, proposal, proposal_momentum, position, slope;

  QNORM_INLINE Departure(const Stride<T>& stride, T latent, T carried, T noise, T force, T a,
                         T lower, T upper) {
    momentum = stride.kept * carried + stride.renewed * noise;
    energy = kick_energy(momentum, stride.impulse * force);
    const T kicked = momentum + stride.impulse * force;
    proposal = latent * stride.cos + kicked * stride.sin;
    proposal_momentum = kicked * stride.cos - latent * stride.sin;

    const Tilt<T> tilt(a);
    const T z = clamp(proposal, T(-10), T(10)), tail = normal_tail(std::fabs(z));
    const Quantile<T> found = tilt.quantile(z < 0 ? tail : 1 - tail, z < 0 ? 1 - tail : tail);
    position = position_at(found.depth, a, lower, upper);
    slope = -tilt.sign() * found.slope * exp(-z * z / 2) * T(0.3989422804014327);  // du/dz
  }
};

}  // namespace qnorm

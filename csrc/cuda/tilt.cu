// The tilt's draw, density and fitting step: a block a tile. The step's cap needs sums over a whole
// row, so it takes two launches where a row spans several blocks and one where it does not.
#include "math/tilt.h"

#include "cuda/phases.cuh"
#include "math/records.h"

namespace qnorm::cuda {

template <class T>
QNORM_KERNEL tilt_draw_kernel(const TiltDraw<T> op) {
  const Slot slot(op.shape);
  const Quad<T> lower = slot.load(op.lower + slot.box_at),
                upper = slot.load(op.upper + slot.box_at);
  const Quad<T> tilt = slot.load(op.tilt_of(slot.tile) + slot.coordinate);
  const Quad<uint32_t> bits = philox(op.counter[slot.tile.row], slot.quad());
  const uint32_t point = uint32_t(op.point[slot.tile.row]);
  Quad<T> position;
  for (int i = 0; i < 4; ++i) {
    const T uniform = to_uniform<T>(on_lattice(bits[i], point, uint32_t(op.points)));
    position[i] = draw_from(Tilt<T>(tilt[i]), uniform, lower[i], upper[i]);
  }
  slot.store(op.position + slot.at, position);
}

template <class T>
QNORM_KERNEL tilt_log_density_kernel(const TiltLogDensity<T> op) {
  const Slot slot(op.shape);
  const Quad<T> lower = slot.load(op.lower + slot.box_at),
                upper = slot.load(op.upper + slot.box_at);
  const Quad<T> tilt = slot.load(op.tilts + slot.at);
  Quad<T> at_wall, terms;
  for (int i = 0; i < 4; ++i) at_wall[i] = Tilt<T>(tilt[i]).log_density(0);
  for (int64_t draw = 0; draw < op.draws; ++draw) {
    const Quad<T> position = slot.load(op.draw_of(slot.tile, draw) + slot.coordinate);
    for (int i = 0; i < 4; ++i) {
      terms[i] =
          at_wall[i] - std::fabs(tilt[i]) * depth_of(position[i], tilt[i], lower[i], upper[i]);
    }
    const T sum = block_sum(slot.sum(terms));
    if (threadIdx.x == 0) op.result(slot.tile, draw) = sum;
  }
}

// A thread's part of a fitting step, held in registers between its two halves.
template <class T>
struct Fit {
  Slot slot;
  Quad<T> tilt, position, gradient, lower, upper;
  T power, rate;

  __device__ explicit Fit(const TiltUpdate<T>& op)
      : slot(op.shape),
        tilt(slot.load(op.tilt + slot.at)),
        position(slot.load(op.position + slot.at)),
        gradient(slot.load(op.gradient + slot.at)),
        lower(slot.load(op.lower + slot.box_at)),
        upper(slot.load(op.upper + slot.box_at)),
        power(op.power[slot.tile.row]),
        rate(op.rate[slot.tile.row]) {}

  __device__ FitTerms<T> terms_of(int i) const {
    return {tilt[i], position[i], gradient[i], lower[i], upper[i], power, rate};
  }

  // Returns the capped rate that this tile's sums alone would give.
  __device__ T measure(const TiltUpdate<T>& op) const {
    Quad<T> log_density, step_squares, tilt_squares;
    for (int i = 0; i < 4; ++i) {
      const FitTerms<T> terms = terms_of(i);
      log_density[i] = terms.log_density;
      step_squares[i] = terms.step * terms.step;
      tilt_squares[i] = tilt[i] * tilt[i];
    }
    T sums[] = {slot.sum(log_density), slot.sum(step_squares), slot.sum(tilt_squares)};
    block_sums(sums);
    if (threadIdx.x == 0) {
      op.log_density[slot.tile.index] = sums[0];
      op.step_squares[slot.tile.index] = sums[1];
      op.tilt_squares[slot.tile.index] = sums[2];
    }
    return capped_rate(rate, sums[1], sums[2], T(op.shape.size));
  }

  __device__ void step(const TiltUpdate<T>& op, T capped) const {
    Quad<T> drawn = uniforms<T>(op.counter[slot.tile.row], slot.quad()), moved, gain, divergence;
    for (int i = 0; i < 4; ++i) {
      const FitTerms<T> terms = terms_of(i);
      const Tilt<T> next(tilt[i] + capped * terms.step);
      moved[i] = next.a;
      drawn[i] = draw_from(next, drawn[i], lower[i], upper[i]);
      gain[i] = terms.gain(next);
      divergence[i] = next.log_density(next.mean_depth());
    }
    slot.store(op.tilt + slot.at, moved);
    slot.store(op.position + slot.at, drawn);
    T sums[] = {slot.sum(gain), slot.sum(divergence)};
    block_sums(sums);
    if (threadIdx.x == 0)
      op.gain[slot.tile.index] = sums[0], op.divergence[slot.tile.index] = sums[1];
  }
};

template <class T>
QNORM_KERNEL tilt_update_kernel(const TiltUpdate<T> op) {
  const Fit<T> fit(op);
  fit.step(op, fit.measure(op));
}

template <class T>
QNORM_KERNEL fit_step_kernel(const FitStep<T> op) {
  const Team team{op.record.shape.tile(blockIdx.x), 1};
  for (int phase = 0; phase <= op.record.phases().last; ++phase) {
    op.record.run(team, phase);
    __syncthreads();
  }
  const TiltUpdate<T> update = op.update();
  const Fit<T> fit(update);
  fit.step(update, fit.measure(update));
}

template <class T>
QNORM_KERNEL tilt_measure_kernel(const TiltUpdate<T> op) {
  Fit<T>(op).measure(op);
}

template <class T>
QNORM_KERNEL tilt_step_kernel(const TiltUpdate<T> op) {
  const Fit<T> fit(op);
  const int64_t tiles = op.shape.row_tiles(), first = fit.slot.tile.row * tiles;
  T sums[2] = {};
  for (int64_t tile = first + threadIdx.x; tile < first + tiles; tile += kThreads) {
    sums[0] += T(op.step_squares[tile]), sums[1] += T(op.tilt_squares[tile]);
  }
  block_sums(sums);
  fit.step(op, capped_rate(fit.rate, sums[0], sums[1], T(op.shape.size)));
}

template <class T>
void tilt_draw(const TiltDraw<T>& op, const Context& context) {
  launch(tilt_draw_kernel<T>, op.shape.tiles(), op, context);
}

template <class T>
void tilt_log_density(const TiltLogDensity<T>& op, const Context& context) {
  launch(tilt_log_density_kernel<T>, op.shape.tiles(), op, context);
}

template <class T>
void tilt_update(const TiltUpdate<T>& op, const Context& context) {
  launch_around_row_sum(tilt_update_kernel<T>, tilt_measure_kernel<T>, tilt_step_kernel<T>, op,
                        context);
}

template <class T>
void fit_step(const FitStep<T>& op, const Context& context) {
  const Shape shape = op.record.shape;
  if (shape.row_tiles() == 1) return launch(fit_step_kernel<T>, shape.tiles(), op, context);
  run_phases(op.record, context);
  tilt_update(op.update(), context);
}

QNORM_REGISTER(cuda, fit_step);
QNORM_REGISTER(cuda, tilt_draw);
QNORM_REGISTER(cuda, tilt_log_density);
QNORM_REGISTER(cuda, tilt_update);

}  // namespace qnorm::cuda

// The draws, density, fit and annealing step of the normal distribution and the sphere.
#include "math/normal.h"

#include "cuda/phases.cuh"

namespace qnorm::cuda {

QNORM_REGISTER_PHASES(cuda, normal_plain, NormalPlain);
QNORM_REGISTER_PHASES(cuda, normal_draw, NormalDraw);
QNORM_REGISTER_PHASES(cuda, normal_log_density, NormalLogDensity);
QNORM_REGISTER_PHASES(cuda, normal_update, NormalUpdate);
QNORM_REGISTER_PHASES(cuda, normal_turn, NormalTurn);

}  // namespace qnorm::cuda

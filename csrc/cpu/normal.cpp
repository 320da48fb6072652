// The draws, density, fit and annealing step of the normal distribution and the sphere.
#include "math/normal.h"

#include "cpu/phases.h"

namespace qnorm::cpu {

QNORM_REGISTER_PHASES(cpu, normal_plain, NormalPlain);
QNORM_REGISTER_PHASES(cpu, normal_draw, NormalDraw);
QNORM_REGISTER_PHASES(cpu, normal_log_density, NormalLogDensity);
QNORM_REGISTER_PHASES(cpu, normal_update, NormalUpdate);
QNORM_REGISTER_PHASES(cpu, normal_turn, NormalTurn);

}  // namespace qnorm::cpu

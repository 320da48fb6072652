// A Metropolis-Hastings step in the unit cube.
#include "math/walk.h"

#include "cpu/phases.h"

namespace qnorm::cpu {

QNORM_REGISTER_PHASES(cpu, walk_step, WalkStep);

}  // namespace qnorm::cpu

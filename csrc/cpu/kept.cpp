// The update of kept tilts.
#include "math/kept.h"

#include "cpu/phases.h"

namespace qnorm::cpu {

QNORM_REGISTER_PHASES(cpu, follow_gradient, FollowGradient);

}  // namespace qnorm::cpu

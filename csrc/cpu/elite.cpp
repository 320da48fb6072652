// The search that needs no gradient.
#include "math/elite.h"

#include "cpu/phases.h"

namespace qnorm::cpu {

QNORM_REGISTER_PHASES(cpu, merge_elite, MergeElite);
QNORM_REGISTER_PHASES(cpu, restart_walks, RestartWalks);

}  // namespace qnorm::cpu

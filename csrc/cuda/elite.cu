// The search that needs no gradient.
#include "math/elite.h"

#include "cuda/phases.cuh"

namespace qnorm::cuda {

QNORM_REGISTER_PHASES(cuda, merge_elite, MergeElite);
QNORM_REGISTER_PHASES(cuda, restart_walks, RestartWalks);

}  // namespace qnorm::cuda

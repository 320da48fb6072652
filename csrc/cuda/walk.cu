// A Metropolis-Hastings step in the unit cube.
#include "math/walk.h"

#include "cuda/phases.cuh"

namespace qnorm::cuda {

QNORM_REGISTER_PHASES(cuda, walk_step, WalkStep);

}  // namespace qnorm::cuda

// The update of kept tilts.
#include "math/kept.h"

#include "cuda/phases.cuh"

namespace qnorm::cuda {

QNORM_REGISTER_PHASES(cuda, follow_gradient, FollowGradient);

}  // namespace qnorm::cuda

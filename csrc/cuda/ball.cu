// The projected ascent step in an l2 ball.
#include "math/ball.h"

#include "cuda/phases.cuh"

namespace qnorm::cuda {

QNORM_REGISTER_PHASES(cuda, ball_step, BallStep);

}  // namespace qnorm::cuda

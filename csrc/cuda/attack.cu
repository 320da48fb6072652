// The attack's step, in a box and in an l2 ball.
#include "math/attack.h"

#include "cuda/phases.cuh"

namespace qnorm::cuda {

QNORM_REGISTER_PHASES(cuda, box_attack, BoxAttack);
QNORM_REGISTER_PHASES(cuda, ball_attack, BallAttack);

}  // namespace qnorm::cuda

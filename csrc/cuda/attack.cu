// The attack's step, in a box and in an l2 ball.
#include "math/attack.h"

#include "cuda/phases.cuh"

namespace qnorm::cuda {

QNORM_REGISTER_PHASES(cuda, box_attack, BoxAttack);
QNORM_REGISTER_PHASES(cuda, ball_attack, BallAttack);
QNORM_REGISTER_PHASES(cuda, steer_ascent, SteerAscent);
QNORM_REGISTER_PHASES(cuda, scatter_probe, ScatterProbe);
QNORM_REGISTER_PHASES(cuda, resize_ball, ResizeBall);

}  // namespace qnorm::cuda

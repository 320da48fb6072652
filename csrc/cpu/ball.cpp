// The projected ascent step in an l2 ball.
#include "math/ball.h"

#include "cpu/phases.h"

namespace qnorm::cpu {

QNORM_REGISTER_PHASES(cpu, ball_step, BallStep);

}  // namespace qnorm::cpu

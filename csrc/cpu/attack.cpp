// The attack's step, in a box and in an l2 ball.
#include "math/attack.h"

#include "cpu/phases.h"

namespace qnorm::cpu {

QNORM_REGISTER_PHASES(cpu, box_attack, BoxAttack);
QNORM_REGISTER_PHASES(cpu, ball_attack, BallAttack);
QNORM_REGISTER_PHASES(cpu, steer_ascent, SteerAscent);
QNORM_REGISTER_PHASES(cpu, scatter_probe, ScatterProbe);
QNORM_REGISTER_PHASES(cpu, resize_ball, ResizeBall);

}  // namespace qnorm::cpu

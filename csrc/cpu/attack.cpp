// The attack's step, in a box and in an l2 ball.
#include "math/attack.h"

#include "cpu/phases.h"

namespace qnorm::cpu {

QNORM_REGISTER_PHASES(cpu, box_attack, BoxAttack);
QNORM_REGISTER_PHASES(cpu, ball_attack, BallAttack);

}  // namespace qnorm::cpu

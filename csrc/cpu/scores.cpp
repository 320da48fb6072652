// What is read from the model's answer: its losses, and whether its gradient is of any use.
#include "cpu/phases.h"
#include "math/classes.h"
#include "math/watch.h"

namespace qnorm::cpu {

QNORM_REGISTER_PHASES(cpu, log_cross_entropy, LogCrossEntropy);
QNORM_REGISTER_PHASES(cpu, score_classes, ScoreClasses);
QNORM_REGISTER_PHASES(cpu, watch_gradient, WatchGradient);

}  // namespace qnorm::cpu

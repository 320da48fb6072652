// What is read from the model's answer: its losses, and whether its gradient is of any use.
#include "cuda/phases.cuh"
#include "math/classes.h"
#include "math/watch.h"

namespace qnorm::cuda {

QNORM_REGISTER_PHASES(cuda, log_cross_entropy, LogCrossEntropy);
QNORM_REGISTER_PHASES(cuda, score_classes, ScoreClasses);
QNORM_REGISTER_PHASES(cuda, watch_gradient, WatchGradient);

}  // namespace qnorm::cuda

// Adding noise to an input, and the gradient's way back.
#include "math/added.h"

#include "cpu/phases.h"

namespace qnorm::cpu {

QNORM_REGISTER_PHASES(cpu, add_noise, AddNoise);
QNORM_REGISTER_PHASES(cpu, noise_gradient, NoiseGradient);

}  // namespace qnorm::cpu

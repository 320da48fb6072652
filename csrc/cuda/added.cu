// Adding noise to an input, and the gradient's way back.
#include "math/added.h"

#include "cuda/phases.cuh"

namespace qnorm::cuda {

QNORM_REGISTER_PHASES(cuda, add_noise, AddNoise);
QNORM_REGISTER_PHASES(cuda, noise_gradient, NoiseGradient);

}  // namespace qnorm::cuda

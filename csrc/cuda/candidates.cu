// The search's work between two rounds.
#include "math/candidates.h"

#include "cuda/phases.cuh"

namespace qnorm::cuda {

QNORM_REGISTER_PHASES(cuda, summarise_fit, SummariseFit);
QNORM_REGISTER_PHASES(cuda, merge_tilts, MergeTilts);
QNORM_REGISTER_PHASES(cuda, tilt_headings, TiltHeadings);
QNORM_REGISTER_PHASES(cuda, weigh_modes, WeighModes);
QNORM_REGISTER_PHASES(cuda, aim_tilts, AimTilts);

}  // namespace qnorm::cuda

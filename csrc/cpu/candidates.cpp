// The search's work between two rounds.
#include "math/candidates.h"

#include "cpu/phases.h"

namespace qnorm::cpu {

QNORM_REGISTER_PHASES(cpu, summarise_fit, SummariseFit);
QNORM_REGISTER_PHASES(cpu, merge_tilts, MergeTilts);
QNORM_REGISTER_PHASES(cpu, tilt_headings, TiltHeadings);
QNORM_REGISTER_PHASES(cpu, weigh_modes, WeighModes);
QNORM_REGISTER_PHASES(cpu, aim_tilts, AimTilts);

}  // namespace qnorm::cpu

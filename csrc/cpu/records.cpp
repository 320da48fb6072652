// The samplers' records for each row.
#include "math/records.h"

#include "cpu/phases.h"

namespace qnorm::cpu {

QNORM_REGISTER_PHASES(cpu, record_fit, RecordFit);
QNORM_REGISTER_PHASES(cpu, mix_densities, MixDensities);
QNORM_REGISTER_PHASES(cpu, anneal_prepare, AnnealPrepare);
QNORM_REGISTER_PHASES(cpu, anneal_settle, AnnealSettle);

}  // namespace qnorm::cpu

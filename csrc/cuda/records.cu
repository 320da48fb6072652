// The samplers' records for each row.
#include "math/records.h"

#include "cuda/phases.cuh"

namespace qnorm::cuda {

QNORM_REGISTER_PHASES(cuda, record_fit, RecordFit);
QNORM_REGISTER_PHASES(cuda, mix_densities, MixDensities);
QNORM_REGISTER_PHASES(cuda, anneal_prepare, AnnealPrepare);
QNORM_REGISTER_PHASES(cuda, anneal_settle, AnnealSettle);

}  // namespace qnorm::cuda

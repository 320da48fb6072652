// A kernel that shows which version of the elementary functions the emulated kernels get.
#include "cuda/launch.cuh"

namespace qnorm::cuda {

template <class T>
struct Elementary {
  const T* x;
  T *exp, *cos, *sin;  // the last two take x in turns
  QNORM_ARGUMENTS(x, exp, cos, sin);
};

template <class T>
QNORM_KERNEL elementary_kernel(const Elementary<T> op) {
  if (threadIdx.x > 0) return;
  const Direction<T> unit = direction(*op.x);
  *op.exp = exp(*op.x);
  *op.cos = unit.cos;
  *op.sin = unit.sin;
}

template <class T>
void elementary(const Elementary<T>& op, const Context& context) {
  launch(elementary_kernel<T>, 1, op, context);
}

QNORM_REGISTER(cuda, elementary);

}  // namespace qnorm::cuda

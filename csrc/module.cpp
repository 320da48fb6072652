// The private Python module. It trusts every pointer: qnorm_cuda.ops checks them first.
#include <pybind11/pybind11.h>

#include "cpu/parallel.h"
#include "describe.h"
#include "registry.h"

namespace py = pybind11;

PYBIND11_MODULE(_qnorm_cuda, module) {
  py::dict kernels, arguments;
  for (const auto& entry : qnorm::registry()) {
    const qnorm::Kernel kernel = entry.second;
    arguments[py::str(entry.first)] = kernel.arguments;
    kernels[py::str(entry.first)] = py::cpp_function(
        [kernel](std::string_view words, int threads, int device, uintptr_t stream) {
          kernel.run(words, {threads, device, reinterpret_cast<void*>(stream)});
        },
        py::call_guard<py::gil_scoped_release>());
  }
  module.def("describe", qnorm::describe);
  module.attr("kernels") = kernels;
  module.attr("arguments") = arguments;
  module.attr("cpu_build") = QNORM_CPU_BUILD;
  module.attr("cuda_build") = QNORM_CUDA_BUILD;
  module.attr("vector_unit") = qnorm::cpu::name_of(qnorm::cpu::vector_unit());
}

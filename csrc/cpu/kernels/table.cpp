#include "vector.h"

namespace dynquant::DYNQUANT_ISA {

extern const Kernels kKernels = {dequantize, fit, matmul, run_step};

}  // namespace dynquant::DYNQUANT_ISA

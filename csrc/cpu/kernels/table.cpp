#include "vector.h"

namespace dynquant::DYNQUANT_ISA {

extern const Kernels kKernels = {dequantize, fit, matmul, matmul_transposed, run_step, search_trellis};

}  // namespace dynquant::DYNQUANT_ISA

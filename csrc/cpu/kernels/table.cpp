#include "vector.h"

namespace dynquant::DYNQUANT_ISA {

extern const Kernels kKernels = {dequantize, fit, matmul};

}  // namespace dynquant::DYNQUANT_ISA

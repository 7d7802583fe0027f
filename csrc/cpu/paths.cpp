#include "paths.h"

#include <vector>

#if defined(DYNQUANT_HAS_AVX2)
#include <cpuid.h>
#elif defined(DYNQUANT_HAS_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(DYNQUANT_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace dynquant {

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
// clang-format on

namespace {

#ifdef DYNQUANT_HAS_AVX2
// The builtin also asks whether the operating system saves the registers, but older compilers lack some
// names.
bool has_avx2() {
  unsigned a, b, c, d;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
         (c & bit_F16C);
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif

#ifdef DYNQUANT_HAS_NEON
bool has_dot_product() {
#if defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}
#endif

std::vector<Path> detect() {
  std::vector<Path> paths = {{"portable", &portable::kKernels}};
#ifdef DYNQUANT_HAS_AVX2
  if (has_avx2()) paths.push_back({"avx2", &avx2::kKernels});
  if (has_avx512()) paths.push_back({"avx512", &avx512::kKernels});
#endif
#ifdef DYNQUANT_HAS_NEON
  if (has_dot_product()) paths.push_back({"neon", &neon::kKernels});
#endif
  return paths;
}

}  // namespace

const Path* runnable_path(int index) {
  static const std::vector<Path> paths = detect();
  return index >= 0 && size_t(index) < paths.size() ? &paths[index] : nullptr;
}

}  // namespace dynquant

#include "runtime/dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace forerun {

#define FORERUN_DECLARE(isa)    \
  namespace isa {               \
  extern const Kernels kernels; \
  }
FORERUN_DECLARE(scalar)
FORERUN_DECLARE(avx2)
FORERUN_DECLARE(avxvnni)
FORERUN_DECLARE(avx512)
FORERUN_DECLARE(avx512vnni)
FORERUN_DECLARE(neon)

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(FORERUN_EMULATED)
  usable = {&avx512vnni::kernels, &avx512::kernels, &avxvnni::kernels, &avx2::kernels};
#elif defined(__x86_64__)
  // Every CPU with AVX2 has F16C, which older compilers cannot ask for.
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) usable.push_back(&avx512vnni::kernels);
  if (has_avx512) usable.push_back(&avx512::kernels);
  unsigned features = 0, unused;  // older compilers do not know AVX-VNNI by name
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (has_avx2 && features & 1 << 4) usable.push_back(&avxvnni::kernels);
  if (has_avx2) usable.push_back(&avx2::kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  usable.push_back(&neon::kernels);  // every Arm Mac has the dot product
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&neon::kernels);
#endif
  usable.push_back(&scalar::kernels);
  return usable;
}

}  // namespace forerun

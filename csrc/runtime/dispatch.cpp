#include "runtime/dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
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

[[maybe_unused]] static Kernels with_product(Kernels kernels, const char* name, decltype(Kernels::multiply) multiply) {
  kernels.name = name, kernels.multiply = multiply;
  return kernels;
}

#if defined(__x86_64__)
namespace amx {

void multiply(const Product& product, int panel);
static const Kernels kernels = with_product(avx512vnni::kernels, "amx", multiply);

// Linux lends the tiles only to a process that asks. Older headers lack these numbers.
constexpr int kGetSupported = 0x1021, kRequestPermission = 0x1023, kTileData = 18;

[[maybe_unused]] static bool supported() {
  unsigned features = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  uint64_t states = 0;
#ifdef __linux__
  syscall(SYS_arch_prctl, kGetSupported, &states);
#endif
  return features & 1 << 25 && states & 1 << kTileData;
}

}  // namespace amx
#elif defined(__aarch64__)
namespace i8mm {

void multiply(const Product& product, int panel);
static const Kernels kernels = with_product(neon::kernels, "i8mm", multiply);

}  // namespace i8mm
#endif

bool enable([[maybe_unused]] const Kernels& kernels) {
#if defined(__x86_64__) && defined(__linux__) && !defined(FORERUN_EMULATED)
  if (&kernels == &amx::kernels) return syscall(SYS_arch_prctl, amx::kRequestPermission, amx::kTileData) == 0;
#endif
  return true;
}

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(FORERUN_EMULATED)
  usable = {&avx512vnni::kernels, &amx::kernels, &avx512::kernels, &avxvnni::kernels, &avx2::kernels};
#elif defined(__x86_64__)
  // Every CPU with AVX2 has F16C, which older compilers cannot ask for.
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) usable.push_back(&avx512vnni::kernels);
  if (!usable.empty() && amx::supported()) usable.push_back(&amx::kernels);  // not first until it has been timed
  if (has_avx512) usable.push_back(&avx512::kernels);
  unsigned features = 0, unused;  // older compilers do not know AVX-VNNI by name
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (has_avx2 && features & 1 << 4) usable.push_back(&avxvnni::kernels);
  if (has_avx2) usable.push_back(&avx2::kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  usable.push_back(&neon::kernels);  // every Arm Mac has the dot product
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
  if (has_i8mm) usable.push_back(&i8mm::kernels);  // not first: Apple publishes no timings to judge it by
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kI8mm = 1 << 13;  // older headers lack it
  bool has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (has_dot && getauxval(AT_HWCAP2) & kI8mm) usable.push_back(&i8mm::kernels);
  if (has_dot) usable.push_back(&neon::kernels);
#endif
  usable.push_back(&scalar::kernels);
  return usable;
}

}  // namespace forerun

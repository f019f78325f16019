#include "runtime/dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif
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
// Asked of the CPU itself: the compiler's own test needs a library that clang does not link on Windows.
struct X86Features {
  bool avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false, amx = false;

  X86Features() {
    auto has = [](unsigned found, unsigned wanted) { return (found & wanted) == wanted; };
    unsigned basic = 0, saved = 0, b7 = 0, c7 = 0, d7 = 0, a7_1 = 0, unused;
    __get_cpuid(1, &unused, &unused, &basic, &unused);
    if (!has(basic, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return;
    asm volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));  // the registers that the system keeps for a thread
    __get_cpuid_count(7, 0, &unused, &b7, &c7, &d7);
    __get_cpuid_count(7, 1, &a7_1, &unused, &unused, &unused);
    avx2 = has(saved, 0x06) && has(b7, bit_AVX2);
    avx_vnni = avx2 && has(a7_1, 1 << 4);
    avx512 = avx2 && has(saved, 0xE0) && has(b7, bit_AVX512F | bit_AVX512BW | bit_AVX512VL);
    avx512_vnni = avx512 && has(c7, bit_AVX512VNNI);
    amx = avx512_vnni && has(d7, 1 << 25);
  }
};

namespace amx {

void multiply(const Product& product, int first, int end);
static const Kernels kernels = with_product(avx512vnni::kernels, "amx", multiply);

// Linux lends the tiles only to a process that asks. Older headers lack these numbers.
[[maybe_unused]] constexpr int kGetSupported = 0x1021, kRequestPermission = 0x1023, kTileData = 18;

[[maybe_unused]] static bool lent() {
  uint64_t states = 0;
#ifdef __linux__
  syscall(SYS_arch_prctl, kGetSupported, &states);
#endif
  return states & 1 << kTileData;
}

}  // namespace amx
#elif defined(__aarch64__)
namespace i8mm {

void multiply(const Product& product, int first, int end);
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
  X86Features cpu;
  if (cpu.avx512_vnni) usable.push_back(&avx512vnni::kernels);
  if (cpu.amx && amx::lent()) usable.push_back(&amx::kernels);  // not first until it has been timed
  if (cpu.avx512) usable.push_back(&avx512::kernels);
  if (cpu.avx_vnni) usable.push_back(&avxvnni::kernels);
  if (cpu.avx2) usable.push_back(&avx2::kernels);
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

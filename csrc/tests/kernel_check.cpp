// Holds every usable instruction set to the scalar kernels, bit for bit, without Python:
// so it also runs under an emulator and under sanitizers. Prints the names that it checked.
// With an argument, it checks the last format only.
#include <bit>
#include <cstdio>

#include "runtime/dispatch.h"
#include "tests/fixture.h"

namespace {

using namespace forerun;

Floats results(const Kernels& kernels, Format format, int threads) {
  Fixture fixture(kernels, format);
  Floats all = fixture.run_products();
  auto add = [&](const Floats& more) { all.insert(all.end(), more.begin(), more.end()); };
  add(fixture.run_worst_case());
  // The rest of a pass differs only by the kind of its inputs, its cache and its activation.
  if (format == Format::f32 || format == Format::q8 || format == Format::mxfp4 || format == Format::q4_k)
    add(fixture.run_model(threads, is_integer(format) ? CacheType::f16 : CacheType::f32));
  if (format != Format::q8) return all;
  add(fixture.run_model(threads, CacheType::q8));
  for (RecurrentKind kind : {RecurrentKind::mamba, RecurrentKind::convolution})
    add(fixture.run_model(threads, CacheType::f16, kind));
  for (CacheType type : {CacheType::f16, CacheType::q8})
    add(fixture.run_long_context(threads, type)), add(fixture.run_drafters(threads, type));
  return all;
}

}  // namespace

int main(int arguments, char**) {
  std::vector<const Kernels*> usable = usable_kernels();
  uint64_t digest = 0;
  for (Format format = arguments > 1 ? kLastFormat : Format{}; format <= kLastFormat;
       format = Format{static_cast<int>(format) + 1}) {
    Floats expected = results(*usable.back(), format, 1);
    for (const Kernels* kernels : usable)
      if (!enable(*kernels) || results(*kernels, format, 3) != expected) {  // also true if either holds a NaN
        std::printf("%s differs from the scalar kernels in format %d\n", kernels->name, static_cast<int>(format));
        return 1;
      }
    for (float value : expected) digest = digest * 1099511628211 + std::bit_cast<uint32_t>(value + 0.f);
  }
  for (const Kernels* kernels : usable) std::printf("%s ", kernels->name);
  std::printf("\n%016llx\n", static_cast<unsigned long long>(digest));
}

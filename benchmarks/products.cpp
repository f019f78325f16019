// One core's products against their floor: a loop of only their multiplications and additions. products.py builds it.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <vector>

#include "kernels/encode.h"
#include "kernels/matmul.h"

using namespace forerun;
using namespace forerun::FORERUN_ISA;

namespace {

constexpr int kInputs = 2048, kOutputs = 2048, kTurns = 41;
constexpr size_t kWeightBytes = 256 << 20;  // more than the CPU's caches hold, so that weights come from memory

template <class Work>
double seconds_of(Work work) {
  auto now = [] {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
  };
  double start = now();
  work();
  return now() - start;
}

// As many multiply-adds as so many rows need, on registers.
[[gnu::noinline]] void floor_loop(int rows) {
  constexpr int kSums = 12;
  Ints sums[kSums] = {}, codes = {}, quad = pinned(codes);
  for (size_t left = size_t(rows) * kInputs * kOutputs / sizeof(Ints) / kSums; left > 0; --left)
#pragma GCC unroll 12
    for (Ints& sum : sums) sum = add_products(sum, codes = pinned(codes), quad);
}

void measure(const char* name, Format format, uint8_t* weights, int rows) {
  Matrix matrix{weights, format, kOutputs, kInputs};
  std::vector<float> in(kInputs), ones(rows, 1), out(size_t(rows) * (kOutputs + kPanel));
  std::vector<uint8_t> blocks(rows * encoded_row_bytes(matrix));
  EncodedRows encoded{blocks.data(), ones.data(), rows};
  for (float& value : in) value = std::rand() % 200 - 100;
  for (int row = 0; row < rows; ++row) encode(in.data(), nullptr, format, 0, kInputs / kBlock, encoded, row);

  static size_t place = 0;
  std::vector<double> times, ratios;
  for (int turn = 0; turn < kTurns; ++turn) {
    int repeats = ceil_div(48, rows);
    double floor = seconds_of([&] { floor_loop(rows * repeats); });
    double seconds = seconds_of([&] {
      for (int repeat = 0; repeat < repeats; ++repeat, place += packed_bytes(matrix)) {
        if (place + packed_bytes(matrix) > kWeightBytes) place = 0;
        matrix.data = weights + place;
        multiply({matrix, encoded, Epilogue::store, out.data(), kOutputs + kPanel}, 0, kOutputs / kPanel);
      }
    });
    times.push_back(seconds / repeats), ratios.push_back(seconds / floor);
  }
  std::ranges::sort(times), std::ranges::sort(ratios);
  std::printf("%s %d %.1f %.3f\n", name, rows, 1e6 * times[kTurns / 2], ratios[kTurns / 2]);
}

}  // namespace

// For each format, and each number of rows among the arguments: microseconds, and their ratio to the floor.
int main(int count, char** arguments) {
  auto* weights = static_cast<uint8_t*>(std::aligned_alloc(2 << 20, kWeightBytes));
  std::memset(weights, 0x34, kWeightBytes);  // as a scale, an ordinary number
  std::pair<const char*, Format> formats[] = {{"Q4_K", Format::q4_k},     {"Q6_K", Format::q6_k},
                                              {"IQ4_XS", Format::iq4_xs}, {"q4", Format::q4},
                                              {"q8", Format::q8},         {"Q8_0", Format::q8_0}};
  for (auto [name, format] : formats)
    for (int at = 1; at < count; ++at) measure(name, format, weights, std::atoi(arguments[at]));
}

// Holds every usable instruction set to the scalar kernels, bit for bit, without Python:
// so it also runs under an emulator and under sanitizers. Prints the names that it checked.
#include <algorithm>
#include <bit>
#include <cstdio>
#include <deque>
#include <random>

#include "dispatch.h"
#include "transformer.h"

namespace {

using namespace forerun;
using Floats = std::vector<float>;

// Nothing here is a multiple of a panel or a block.
constexpr int kVocabulary = 75, kHidden = 72, kInner = 88, kHeads = 6, kKeyHeads = 2, kHeadDim = 24;

class Fixture {
 public:
  Fixture(const Kernels& kernels, Format format) : kernels_(kernels), format_(format) {}

  // Heavy-tailed, as real weights and activations are.
  Floats values(size_t count, float scale) {
    Floats result(count);
    for (float& value : result) value = (static_cast<int>(random_() % 255) - 127) * scale / (random_() % 32 ? 128 : 16);
    return result;
  }

  Matrix pack(const Floats& rows, int outputs, int inputs) {
    Matrix matrix{nullptr, format_, outputs, inputs};
    matrix.data = memory_.emplace_back(packed_bytes(matrix)).data();
    for (int panel = 0; panel < ceil_div(outputs, kPanel); ++panel)
      if (!kernels_.pack_panel({&rows[size_t(panel) * kPanel * inputs], inputs, 1}, matrix, panel))
        throw std::runtime_error("pack");
    return matrix;
  }

  Matrix matrix(int outputs, int inputs) { return pack(values(outputs * inputs, 0.125f), outputs, inputs); }

  // Logits and rankings of a prompt that crosses a page, then of trees of every size up to two tiles.
  Floats run_model(int threads) {
    StackWeights weights{kHidden, kHeads, kKeyHeads, 512, 1e-5f, values(kHeadDim / 2, 0.5f), {}};
    Matrix embedding = matrix(kVocabulary, kHidden), head = matrix(kVocabulary, kHidden);
    for (int layer = 0; layer < 2; ++layer)
      weights.layers.push_back(
          {values(kHidden, 1), values(kHidden, 1), matrix((kHeads + 2 * kKeyHeads) * kHeadDim, kHidden),
           matrix(kHidden, kHeads * kHeadDim), matrix(2 * round_up(kInner, kPanel), kHidden), matrix(kHidden, kInner)});
    ThreadPool pool(threads);
    Transformer model({weights, is_integer(format_), kernels_, pool}, embedding, values(kHidden, 1), head);
    KvCache cache(model.cache_shape());
    Floats seen;
    for (int step = 0; step <= 14; ++step) {
      int nodes = step ? step : 125;
      TreeInput tree{&cache, {}, {}, nodes};
      for (int node = 0; node < nodes; ++node) {
        tree.tokens.push_back(random_() % kVocabulary);
        tree.parents.push_back(step && node ? static_cast<int>(random_() % node) : node - 1);
      }
      Floats logits(nodes * model.logits_stride()), probabilities(8);
      model.forward({tree}, logits, [] {});
      std::vector<int32_t> best(8);
      kernels_.top_k(logits.data(), kVocabulary, 8, best.data(), probabilities.data());
      for (const Floats& part : {logits, probabilities, Floats(best.begin(), best.end())})
        seen.insert(seen.end(), part.begin(), part.end());
      std::vector<int> path;
      for (int node = nodes - 1; node >= 0; node = tree.parents[node]) path.insert(path.begin(), node);
      cache.commit(path, pool);
    }
    return seen;
  }

  // Each row times itself and its negative: the largest sums that the 16-bit lanes can meet.
  Floats run_worst_case() {
    constexpr int kRows = 96;
    Floats rows = values(kRows * kBlock, 1);
    for (int row = 0; row < kBlock; ++row) {
      std::fill_n(&rows[row * kBlock], kBlock, row % 2 ? 0.f : row ? -1.f : 1.f);
      rows[row * kBlock + row] *= 2, rows[row * kBlock + row] += row % 2;
    }
    std::transform(rows.begin(), rows.begin() + rows.size() / 2, rows.begin() + rows.size() / 2, std::negate());
    std::vector<FloatInput> blocks(kRows);
    Floats scales(kRows, 1), products(kRows * kRows);
    Product product{pack(rows, kRows, kBlock),
                    {reinterpret_cast<uint8_t*>(blocks.data()), scales.data(), kRows},
                    Epilogue::store,
                    products.data(),
                    kRows};
    for (int row = 0; row < kRows; ++row)
      kernels_.encode(&rows[row * kBlock], nullptr, format_, 0, 1, product.rows, row);
    for (int panel = 0; panel < kRows / kPanel; ++panel) kernels_.multiply(product, panel);
    return products;
  }

 private:
  const Kernels& kernels_;
  Format format_;
  std::mt19937 random_{7};
  std::deque<std::vector<uint8_t>> memory_;
};

Floats results(const Kernels& kernels, Format format, int threads) {
  Fixture fixture(kernels, format);
  Floats all = fixture.run_model(threads), worst = fixture.run_worst_case();
  all.insert(all.end(), worst.begin(), worst.end());
  return all;
}

}  // namespace

int main() {
  std::vector<const Kernels*> usable = usable_kernels();
  uint64_t digest = 0;
  for (Format format : {Format::f32, Format::f16, Format::bf16, Format::q8, Format::q4}) {
    Floats expected = results(*usable.back(), format, 1);
    for (const Kernels* kernels : usable)
      if (results(*kernels, format, 3) != expected) {  // also true if either holds a NaN
        std::printf("%s differs from the scalar kernels in format %d\n", kernels->name, static_cast<int>(format));
        return 1;
      }
    for (float value : expected) digest = digest * 1099511628211 + std::bit_cast<uint32_t>(value + 0.f);
  }
  for (const Kernels* kernels : usable) std::printf("%s ", kernels->name);
  std::printf("\n%016llx\n", static_cast<unsigned long long>(digest));
}

// A small random model in any weight format, for the checks that run without Python.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>

#include "models/transformer.h"
#include "weights/repack.h"

namespace forerun {

using Floats = std::vector<float>;

constexpr int kVocabSize = 75, kHeads = 6, kKvHeads = 2;

class Fixture {
 public:
  // Nothing is a multiple of a panel or a block, except where GGUF needs it.
  Fixture(const Kernels& kernels, Format format)
      : kernels_(kernels),
        format_(format),
        from_gguf_(format > Format::q4),
        unit_(from_gguf_ ? blocks_per_scale(format) * kBlock : 1) {}

  // Heavy-tailed, as real weights and activations are.
  Floats values(size_t count, float scale) {
    Floats result(count);
    for (float& value : result) value = (static_cast<int>(random_() % 255) - 127) * scale / (random_() % 32 ? 128 : 16);
    return result;
  }

  Matrix empty(Format format, int outputs, int inputs) {
    Matrix matrix{nullptr, format, outputs, inputs};
    matrix.data = memory_.emplace_back(packed_bytes(matrix)).data();
    return matrix;
  }

  Matrix pack(Format format, const Floats& rows, int outputs, int inputs) {
    Matrix matrix = empty(format, outputs, inputs);
    for (int panel = 0; panel < ceil_div(outputs, kPanel); ++panel)
      if (!kernels_.pack_panel({&rows[size_t(panel) * kPanel * inputs], inputs, 1}, matrix, panel))
        throw std::runtime_error("pack");
    return matrix;
  }

  // Any bytes are a row of GGUF's, but for the float16 scales, which are set afterwards.
  Matrix repack(int outputs, int inputs, bool extreme) {
    Matrix matrix = empty(format_, outputs, inputs);
    size_t row_bytes = gguf_row_bytes(format_, inputs);
    std::vector<uint8_t> rows(outputs * row_bytes);
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = random_() & (i % 2 ? 0xBF : 0xFF);  // finite as float16
    for (size_t i = 0; format_ == Format::mxfp4 && i < rows.size(); i += gguf_row_bytes(format_, kBlock)) rows[i] = 0;
    for (int panel = 0; panel < ceil_div(outputs, kPanel); ++panel)
      if (!repack_panel(&rows[panel * kPanel * row_bytes], matrix, panel)) throw std::runtime_error("repack");
    int exponent = 13 - (has_wide_codes(format_) ? 8 : code_bits(format_)) - (has_spans(format_) ? 4 : 0);
    for (size_t index = 0; index < block_count(matrix); ++index) {
      IntegerBlock block = integer_block(matrix, index);
      for (int i = 0; i < scale_count(format_); ++i) block.scales[i].bits = exponent << 10 | (random_() & 0x83FF);
      for (int i = 0; format_ == Format::mxfp4 && i < kPanel; ++i)
        reinterpret_cast<Power*>(block.scales)[i].exponent = 119 + random_() % 3;
      for (int plane = 0; extreme && plane < code_bits(format_); ++plane)
        for (int i = 0; i < kCacheLine; ++i)
          block.codes[plane * block.plane + i] = i / 4 % 2 ? 0xFF : format_ == Format::mxfp4 ? 0x77 : 0;
    }
    return matrix;
  }

  Matrix matrix(int outputs, int inputs) {
    if (from_gguf_ && inputs % unit_ == 0) return repack(outputs, inputs, false);
    return pack(from_gguf_ ? Format::q8 : format_, values(outputs * inputs, 0.125f), outputs, inputs);
  }

  // One layer as in Llama, and one with what most other dense families add. With `all`, what the kernels of other
  // layers need too: a recurrent one with experts, and one that shares its keys, with embeddings for each.
  StackWeights stack(int hidden, bool all) {
    constexpr int kHeadDim = 24, kQueries = kHeads * kHeadDim, kKeys = kKvHeads * kHeadDim;
    int inner = round_up(88, unit_);
    Activation activation = format_ == Format::q8      ? Activation::silu
                            : format_ == Format::mxfp4 ? Activation::clamped_swiglu
                                                       : Activation::gelu_tanh;
    AttentionShape full{kKvHeads, kHeadDim, 0, {values(kHeadDim / 2, 0.5f), 1}};
    AttentionShape sliding{kKvHeads, kHeadDim, 21, {values(kHeadDim / 3, 0.5f), 1.1f}};
    StackWeights weights{hidden, kHeads, 2048, 1e-5f, 0.2f, activation, {full, sliding}, {}};
    weights.layers.push_back({values(hidden, 1),
                              {matrix(kQueries + 2 * kKeys, hidden)},
                              {},
                              {},
                              {},
                              false,
                              matrix(hidden, kQueries),
                              {},
                              values(hidden, 1),
                              {matrix(2 * round_up(inner, kPanel), hidden)},
                              matrix(hidden, inner),
                              {}});
    weights.layers.push_back({values(hidden, 1),
                              {matrix(kQueries + 7, hidden), matrix(2 * kKeys - 7, hidden)},
                              values(kQueries + 2 * kKeys, 1),
                              values(kHeadDim, 1),
                              values(kHeadDim, 1),
                              true,
                              matrix(hidden, kQueries),
                              values(hidden, 1),
                              values(hidden, 1),
                              {matrix(inner, hidden), matrix(inner, hidden)},
                              matrix(hidden, inner),
                              values(hidden, 1)});
    if (!all) return weights;
    constexpr int kExperts = 3, kEmbedding = 20;
    Layer sparse = weights.layers[0];
    sparse.gate_up = {matrix(kExperts * 2 * round_up(inner, kPanel), hidden)};
    sparse.down = matrix(kExperts * round_up(hidden, kPanel), inner);
    sparse.router = {values(hidden, 1), pack(Format::f32, values(kExperts * hidden, 0.05f), kExperts, hidden), 2,
                     false};
    sparse.router->shared = {matrix(1, hidden), values(hidden, 1), weights.layers[0].gate_up, weights.layers[0].down};
    sparse.router->gate_bias = values(kExperts * inner, 4), sparse.router->up_bias = values(kExperts * inner, 4);
    RecurrentShape shape{RecurrentKind::delta_net, 1, 2, 16, 32, 4, false};
    sparse.recurrent = {shape, values(shape.taps * shape.channels(), 0.5f), {-0.1f, -2}, values(2, 1), values(32, 1)};
    sparse.qkv = {matrix(shape.projected_width(), hidden)};
    sparse.out = matrix(hidden, shape.values());
    Layer sharing = weights.layers[0];
    sharing.qkv = {matrix(kQueries, hidden)}, sharing.projects = Projects::queries, sharing.sinks = values(kHeads, 2);
    weights.layers.insert(weights.layers.end(), {sparse, sharing});
    int embeddings = kEmbedding * weights.layers.size();
    weights.embeddings = {matrix(kVocabSize, embeddings), matrix(embeddings, hidden), values(kEmbedding, 1)};
    for (Layer& layer : weights.layers)
      layer.intake = {matrix(kEmbedding, hidden), matrix(hidden, kEmbedding), values(hidden, 0.2f)};
    return weights;
  }

  // Two adapters side by side, of which the panels take turns.
  const Adapter* adapter(int outputs, int inputs, int experts, Format format) {
    constexpr int kRanks = 2 * kPanel, kDepth = 5;
    auto factor = [&](size_t count) {
      Floats floats = values(count, 0.1f);
      size_t size = format == Format::f32 ? sizeof(float) : sizeof(BFloat);
      uint8_t* bytes = memory_.emplace_back(count * size).data();
      for (size_t i = 0; i < count; ++i)
        std::memcpy(bytes + i * size, reinterpret_cast<uint8_t*>(&floats[i] + 1) - size, size);
      return bytes;
    };
    int panels = ceil_div(outputs, kPanel);
    std::vector<int>& firsts = firsts_.emplace_back(panels);
    for (int panel = 0; panel < panels; ++panel) firsts[panel] = panel % 2 * (kRanks - kDepth);
    return &adapters_.emplace_back(Adapter{factor(experts * kRanks * inputs), factor(panels * kDepth * kPanel), format,
                                           firsts.data(), experts, kRanks, inputs, panels, kDepth});
  }

  // The same layers with the other kinds of recurrence, routing and positions, and with adapters.
  void vary(StackWeights& weights, RecurrentKind kind) {
    Layer& sparse = weights.layers[2];
    bool is_mamba = kind == RecurrentKind::mamba;
    RecurrentShape shape = is_mamba ? RecurrentShape{kind, 2, 6, 32, 16, 4} : RecurrentShape{kind, 0, 1, 0, 48, 3};
    int heads = is_mamba * shape.value_heads;
    sparse.recurrent = {shape,
                        values(shape.taps * shape.channels(), 0.5f),
                        Floats(heads, -0.3f),
                        values(heads, 1),
                        values(is_mamba * shape.values(), 1),
                        values(shape.channels(), 1),
                        values(heads, 1)};
    sparse.qkv = {matrix(shape.projected_width(), weights.hidden)}, sparse.out = matrix(weights.hidden, shape.values());
    sparse.router->sigmoid = true, sparse.router->bias = values(sparse.router->matrix.outputs, 0.1f);
    weights.layers[1].rotates = false;
    weights.shapes[0].rotary.query_growth = 0.1f, weights.shapes[0].rotary.period = 50;
    for (Layer& layer : weights.layers)
      for (Matrix* one : {&layer.qkv[0], &layer.gate_up.back(), &layer.down}) {
        int experts = layer.router && one != &layer.qkv[0] ? layer.router->matrix.outputs : 1;
        one->adapter = adapter(one->outputs, one->inputs, experts, is_mamba ? Format::f32 : Format::bf16);
      }
  }

  // Logits and rankings of a prompt that crosses a page, then of trees of every size up to two tiles.
  Floats run_model(int threads, CacheType cache_type, RecurrentKind kind = RecurrentKind::delta_net) {
    int hidden = round_up(72, unit_);
    StackWeights weights = stack(hidden, true);
    Matrix embedding = matrix(kVocabSize, hidden), head = matrix(kVocabSize, hidden);
    if (kind != RecurrentKind::delta_net)
      vary(weights, kind), embedding.adapter = adapter(hidden, kVocabSize, 1, Format::bf16);
    ThreadPool pool(threads);
    Transformer model({weights, cache_type, kernels_, pool}, embedding, 3, values(hidden, 1), head,
                      is_integer(format_) ? 5 : 0);
    KvCache cache(model.cache_shape());
    Floats seen;
    for (int step = 0; step <= 14; ++step) {
      int nodes = step ? step : 125;
      TreeInput tree{&cache, {}, {}, nodes};
      for (int node = 0; node < nodes; ++node) {
        tree.tokens.push_back(random_() % kVocabSize);
        tree.parents.push_back(step && node ? static_cast<int>(random_() % node) : node - 1);
      }
      Floats logits(nodes * model.logits_stride()), probabilities(8);
      model.forward({tree}, logits, [] {});
      std::vector<int32_t> best(8);
      kernels_.top_k(logits.data(), kVocabSize, 8, best.data(), probabilities.data());
      for (const Floats& part : {logits, probabilities, Floats(best.begin(), best.end())})
        seen.insert(seen.end(), part.begin(), part.end());
      std::vector<int> path;
      for (int node = nodes - 1; node >= 0; node = tree.parents[node]) path.insert(path.begin(), node);
      model.commit(cache, path);
    }
    return seen;
  }

  // Products of every number of rows up to two tiles, and of enough for AMX and for two sweeps; and a row read back.
  Floats run_products() {
    constexpr int kOutputs = 68, kStride = 5 * kPanel;  // two pairs of panels, and one alone
    int width = from_gguf_ ? round_up(9 * kBlock, unit_) : 9 * kBlock - 5;
    Matrix weights = matrix(kOutputs, width);
    Floats seen(round_up(width, kBlock));
    kernels_.unpack_row(weights, kOutputs - 1, seen.data());
    ThreadPool pool(1);
    Linear linear(kernels_, pool, 1e-5f, Activation::silu);
    for (int count : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 17, 25, 125}) {
      Rows rows;
      rows.reserve(count, width);
      for (int row = 0; row < count; ++row) std::ranges::copy(values(width, 1), rows[row]);
      seen.resize(seen.size() + count * kStride);
      linear(rows, count, nullptr, weights, Epilogue::store, {&seen[seen.size() - count * kStride], kStride});
    }
    return seen;
  }

  // A tree after so many tokens that the threads share each head. The cache's keys and values are all zero.
  Floats run_long_context(int threads, CacheType cache_type) {
    constexpr int kHidden = 72, kPast = 1100;
    Matrix head = matrix(kVocabSize, kHidden);
    ThreadPool pool(threads);
    // Drawn first: compilers evaluate arguments in different orders.
    StackWeights weights = stack(kHidden, false);
    Transformer model({std::move(weights), cache_type, kernels_, pool}, head, 3, values(kHidden, 1), head);
    KvCache cache(model.cache_shape());
    std::vector<int> chain(kPast + 1);
    std::iota(chain.begin(), chain.end(), -1);
    cache.reserve(kPast), cache.set_tree({chain.begin(), chain.end() - 1});
    cache.commit({chain.begin() + 1, chain.end()}, pool);
    Floats logits(3 * model.logits_stride());
    model.forward({{&cache, {1, 2, 3}, {-1, 0, 0}, 3}}, logits, [] {});
    return logits;
  }

  // A block with convolutions after a context that crosses a page, and then layers that borrow that cache.
  Floats run_drafters(int threads, CacheType cache_type) {
    constexpr int kHidden = 72, kContext = 70, kSlots = 5, kTaps = 2, kGroups = 9;
    ThreadPool pool(threads);
    StackWeights weights = stack(kHidden, false), borrowing = weights;
    weights.shapes[0].bidirectional = weights.shapes[1].bidirectional = true;
    for (Layer& layer : weights.layers)
      for (auto* convolution : {&layer.mixer_convolution, &layer.mlp_convolution})
        *convolution = {matrix(2 * kTaps * kGroups, kHidden), values(2 * kTaps * kHidden, 1), kTaps};
    DecoderStack block(std::move(weights), cache_type, kernels_, pool);
    borrowing.borrowed = block.cache_shape();
    for (Layer& layer : borrowing.layers)
      layer.qkv = {matrix(layer.out.inputs, kHidden)}, layer.projects = Projects::queries;
    DecoderStack assistant(std::move(borrowing), cache_type, kernels_, pool);

    KvCache cache(block.cache_shape());
    auto begun = [&](DecoderStack& layers, int nodes) {
      std::vector<TreeInput> chain{{&cache, std::vector<int>(nodes), std::vector<int>(nodes), nodes}};
      std::iota(chain[0].parents.begin(), chain[0].parents.end(), -1);
      layers.begin(chain, 1);
      for (int row = 0; row < nodes; ++row) std::ranges::copy(values(kHidden, 1), layers.hidden[row]);
      return chain;
    };
    std::vector<TreeInput> context = begun(block, kContext);
    block.add_context(context, values(kHidden, 1));
    Floats seen;
    for (DecoderStack* layers : {&block, &assistant}) {
      layers->run(begun(*layers, kSlots), DecoderStack::Finish::all_nodes, [] {});
      for (int row = 0; row < kSlots; ++row)
        seen.insert(seen.end(), layers->outputs[row], layers->outputs[row] + kHidden);
    }
    return seen;
  }

  // The largest sums that the 16-bit lanes can meet: each row times itself and its negative, or
  // GGUF's least and greatest codes times rows that are all 1 or all -1.
  Floats run_worst_case() {
    constexpr int kRows = 96;
    int width = round_up(kBlock, unit_);
    Floats rows = values(kRows * width, 1);
    for (int row = 0; row < kBlock; ++row) {
      std::fill_n(&rows[row * width], width, row % 2 ? 0.f : row ? -1.f : 1.f);
      if (!from_gguf_) rows[row * width + row] *= 2, rows[row * width + row] += row % 2;
    }
    std::transform(rows.begin(), rows.begin() + rows.size() / 2, rows.begin() + rows.size() / 2, std::negate());
    std::vector<FloatInput> blocks(kRows * width / kBlock);
    Floats scales(kRows, 1), products(kRows * kRows);
    Product product{from_gguf_ ? repack(kRows, width, true) : pack(format_, rows, kRows, width),
                    {reinterpret_cast<uint8_t*>(blocks.data()), scales.data(), kRows},
                    Epilogue::store,
                    products.data(),
                    kRows};
    for (int row = 0; row < kRows; ++row)
      kernels_.encode(&rows[row * width], nullptr, format_, 0, width / kBlock, product.rows, row);
    kernels_.multiply(product, 0, kRows / kPanel);
    return products;
  }

 private:
  const Kernels& kernels_;
  Format format_;
  bool from_gguf_;
  int unit_;  // of a row's width
  std::mt19937 random_{7};
  std::deque<std::vector<uint8_t>> memory_;
  std::deque<std::vector<int>> firsts_;
  std::deque<Adapter> adapters_;
};

}  // namespace forerun

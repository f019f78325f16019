// Python's view of the kernels and the transformer. Everything that arrives is checked,
// so a caller's mistake is an exception and never a crash.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <climits>
#include <mutex>

#include "bindings/arrays.h"
#include "dispatch.h"
#include "transformer.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

constexpr int kMaxDimension = 1 << 24;

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : usable_kernels())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this CPU cannot run the kernels '" + name + "'");
}

size_t checked_bytes(Format format, int64_t outputs, int64_t inputs) {
  if (outputs < 1 || inputs < 1 || outputs > kMaxDimension || inputs > kMaxDimension)
    throw std::invalid_argument("a matrix needs from 1 to 2^24 rows and columns");
  return packed_bytes({nullptr, format, static_cast<int>(outputs), static_cast<int>(inputs)});
}

Matrix matrix_in(const uint8_t* data, size_t size, Format format, int outputs, int inputs) {
  if (size != checked_bytes(format, outputs, inputs) || reinterpret_cast<uintptr_t>(data) % sizeof(float))
    throw std::invalid_argument("the buffer does not fit the packed matrix");
  return {const_cast<uint8_t*>(data), format, outputs, inputs};  // only pack() writes, and its buffer is not const
}

// Kernels and threads. The lock is taken without the GIL, and guards the models that use them too.
struct Cpu {
  Cpu(const std::string& isa, int threads) : kernels(kernels_named(isa)), pool(threads) {}

  template <class Body>
  auto exclusively(Body body) {
    nb::gil_scoped_release release;
    std::lock_guard guard(lock);
    return body();
  }

  // Packs `rows` as the matrix's rows from `first` on. They are whole panels, or its last rows.
  bool pack(Array<const float, 2> rows, int first, int outputs, Format format, Array<uint8_t, 1> out) {
    Matrix matrix = matrix_in(out.data(), out.size(), format, outputs, std::min<size_t>(rows.shape(1), INT_MAX));
    int64_t end = first + static_cast<int64_t>(rows.shape(0));
    if (first < 0 || first % kPanel || end > outputs || (end % kPanel && end != outputs))
      throw std::invalid_argument("the rows to pack are not whole panels of the matrix");
    std::atomic<bool> sound = true;
    exclusively([&] {
      pool.run(ceil_div(end - first, kPanel), [&](int panel, int) {
        if (!kernels.pack_panel(rows.data() + size_t(panel) * kPanel * matrix.inputs, matrix, first / kPanel + panel))
          sound = false;
      });
    });
    return sound;
  }

  void top_k(nb::ndarray<const float, nb::ndim<2>, nb::device::cpu> logits, Array<int32_t, 2> tokens,
             Array<float, 2> probabilities) {
    size_t rows = logits.shape(0), k = tokens.shape(1);
    if (logits.stride(1) != 1 || k < 1 || k > kMaxTopK || tokens.shape(0) != rows || probabilities.size() != rows * k)
      throw std::invalid_argument("top_k needs contiguous rows, and from 1 to 16 results for each");
    exclusively([&] {
      pool.run(rows, [&](int row, int) {
        kernels.top_k(logits.data() + row * logits.stride(0), logits.shape(1), k, tokens.data() + row * k,
                      probabilities.data() + row * k);
      });
    });
  }

  void stream(Array<const uint8_t, 1> data) {
    constexpr size_t kPiece = (1 << 22) + 8 * 7 * kCacheLine;  // its streams start in different cache sets
    exclusively([&] {
      pool.run((data.size() + kPiece - 1) / kPiece, [&](int piece, int) {
        kernels.stream(data.data() + piece * kPiece, std::min(kPiece, data.size() - piece * kPiece));
      });
    });
  }

  const Kernels& kernels;
  ThreadPool pool;
  std::mutex lock;
};

struct PackedMatrix {
  PackedMatrix(Array<const uint8_t, 1> data, Format format, int outputs, int inputs)
      : memory(data), view(matrix_in(data.data(), data.size(), format, outputs, inputs)) {}

  Array<const uint8_t, 1> memory;
  Matrix view;
};

using Gains = Array<const float, 1>;
using LayerParts = std::tuple<Gains, PackedMatrix, PackedMatrix, Gains, PackedMatrix, PackedMatrix>;

class Model {
 public:
  Model(Cpu& cpu, int heads, int kv_heads, int context, float epsilon, Gains frequencies, const PackedMatrix& embedding,
        const std::vector<LayerParts>& layers, Gains final_norm, const PackedMatrix& head, bool half_cache)
      : cpu_(cpu),
        transformer_({heads, kv_heads, context, epsilon, copy(frequencies), keep(embedding), keep(head),
                      copy(final_norm), keep(layers)},
                     half_cache, cpu.kernels, cpu.pool) {}

  KvCache* open() const { return new KvCache(transformer_.cache_shape()); }
  int logits_stride() const { return transformer_.logits_stride(); }

  void forward(std::vector<std::tuple<KvCache*, std::vector<int>, std::vector<int>, int>> batch,
               Array<float, 2> logits) {
    std::vector<TreeInput> trees;
    for (auto& [cache, tokens, parents, scored] : batch)
      trees.push_back({cache, std::move(tokens), std::move(parents), scored});
    auto polled = std::chrono::steady_clock::now();
    auto let_ctrl_c_in = [&] {
      if (std::chrono::steady_clock::now() - polled < std::chrono::milliseconds(100)) return;
      nb::gil_scoped_acquire acquire;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      polled = std::chrono::steady_clock::now();
    };
    cpu_.exclusively([&] { transformer_.forward(trees, {logits.data(), logits.size()}, let_ctrl_c_in); });
  }

  void commit(KvCache& cache, const std::vector<int>& path) {
    cpu_.exclusively([&] { cache.commit(path, cpu_.pool); });
  }

 private:
  static std::vector<float> copy(const Gains& values) { return {values.data(), values.data() + values.size()}; }

  Matrix keep(const PackedMatrix& matrix) { return kept_.emplace_back(matrix).view; }

  std::vector<Layer> keep(const std::vector<LayerParts>& parts) {
    std::vector<Layer> layers;
    for (auto& [attention_norm, qkv, out, mlp_norm, gate_up, down] : parts)
      layers.push_back({copy(attention_norm), copy(mlp_norm), keep(qkv), keep(out), keep(gate_up), keep(down)});
    return layers;
  }

  Cpu& cpu_;
  std::vector<PackedMatrix> kept_;
  Transformer transformer_;
};

}  // namespace

void bind_model(nb::module_& module) {
  module.attr("PANEL") = kPanel;
  nb::enum_<Format>(module, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("q8", Format::q8)
      .value("q4", Format::q4);
  module.def("packed_bytes", checked_bytes);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::class_<Cpu>(module, "Cpu")
      .def(nb::init<const std::string&, int>())
      .def("pack", &Cpu::pack, "rows"_a, "first"_a, "outputs"_a, "format"_a, "out"_a.noconvert())
      .def("top_k", &Cpu::top_k, "logits"_a, "tokens"_a.noconvert(), "probabilities"_a.noconvert())
      .def("stream", &Cpu::stream);
  nb::class_<PackedMatrix>(module, "PackedMatrix").def(nb::init<Array<const uint8_t, 1>, Format, int, int>());
  nb::class_<KvCache>(module, "KvCache").def_prop_ro("length", &KvCache::length).def_prop_ro("bytes", &KvCache::bytes);
  nb::class_<Model>(module, "Model")
      .def(nb::init<Cpu&, int, int, int, float, Gains, const PackedMatrix&, const std::vector<LayerParts>&, Gains,
                    const PackedMatrix&, bool>(),
           "cpu"_a, "heads"_a, "kv_heads"_a, "context"_a, "epsilon"_a, "frequencies"_a, "embedding"_a, "layers"_a,
           "final_norm"_a, "head"_a, "half_cache"_a, nb::keep_alive<1, 2>())
      .def_prop_ro("logits_stride", &Model::logits_stride)
      .def("open", &Model::open)
      .def("forward", &Model::forward, "batch"_a, "logits"_a.noconvert())
      .def("commit", &Model::commit);
}

}  // namespace forerun

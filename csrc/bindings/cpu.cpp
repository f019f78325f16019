// Python's view of the kernels. Everything that arrives is checked, here and in the other
// bindings, so a caller's mistake is an exception and never a crash.
#include "bindings/cpu.h"

#include <nanobind/stl/string.h>

#include <climits>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "checks.h"
#include "dispatch.h"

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

using Strided = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;

// Packs `rows` as the matrix's rows from `first` on. They are whole panels, or its last rows.
bool pack(Cpu& cpu, Array<const float, 2> rows, int first, int outputs, Format format, Array<uint8_t, 1> out) {
  Matrix matrix = matrix_in(out.data(), out.size(), format, outputs, std::min<size_t>(rows.shape(1), INT_MAX));
  int64_t end = first + static_cast<int64_t>(rows.shape(0));
  require(first >= 0 && first % kPanel == 0 && end <= outputs && (end % kPanel == 0 || end == outputs),
          "the rows to pack are not whole panels of the matrix");
  std::atomic<bool> sound = true;
  cpu.exclusively([&] {
    cpu.pool.run(ceil_div(end - first, kPanel), [&](int panel, int) {
      FloatRows source{rows.data() + size_t(panel) * kPanel * matrix.inputs, matrix.inputs, 1};
      if (!cpu.kernels.pack_panel(source, matrix, first / kPanel + panel)) sound = false;
    });
  });
  return sound;
}

void unpack(Cpu& cpu, const PackedMatrix& matrix, const std::vector<int>& rows, Array<float, 2> out) {
  size_t inputs = matrix.view.inputs;
  require_tokens(rows, matrix.view.outputs);
  require(out.shape(0) == rows.size() && out.shape(1) == inputs, "the buffer does not fit the rows");
  cpu.exclusively([&] {
    Rows padded;
    padded.reserve(cpu.pool.size(), inputs);
    cpu.pool.run(rows.size(), [&](int index, int thread) {
      cpu.kernels.unpack_row(matrix.view, rows[index], padded[thread]);
      std::copy_n(padded[thread], inputs, out.data() + index * inputs);
    });
  });
}

DenseView view_of(const Strided& matrix) {
  checked_bytes(Format::q8, matrix.shape(0), matrix.shape(1));
  return {matrix.data(), int(matrix.shape(0)), int(matrix.shape(1)), matrix.stride(0), matrix.stride(1)};
}

bool multiply(Cpu& cpu, Strided left, Strided right, Array<float, 2> out) {
  DenseView a = view_of(left), b = view_of(right);
  require(a.columns == b.columns && out.shape(0) == left.shape(0) && out.shape(1) >= size_t(round_up(b.rows, kPanel)),
          "the matrices of a product do not fit each other");
  return cpu.exclusively([&] { return cpu.dense(a, b, {out.data(), out.shape(1)}); });
}

void top_k(Cpu& cpu, Strided logits, Array<int32_t, 2> tokens, Array<float, 2> probabilities) {
  size_t rows = logits.shape(0), k = tokens.shape(1);
  require(
      logits.stride(1) == 1 && k >= 1 && k <= kMaxTopK && tokens.shape(0) == rows && probabilities.size() == rows * k,
      "top_k needs contiguous rows, and from 1 to 16 results for each");
  cpu.exclusively([&] {
    cpu.pool.run(rows, [&](int row, int) {
      cpu.kernels.top_k(logits.data() + row * logits.stride(0), logits.shape(1), k, tokens.data() + row * k,
                        probabilities.data() + row * k);
    });
  });
}

void stream(Cpu& cpu, Array<const uint8_t, 1> data) {
  constexpr size_t kPiece = (1 << 22) + 8 * 7 * kCacheLine;  // its streams start in different cache sets
  cpu.exclusively([&] {
    cpu.pool.run((data.size() + kPiece - 1) / kPiece, [&](int piece, int) {
      cpu.kernels.stream(data.data() + piece * kPiece, std::min(kPiece, data.size() - piece * kPiece));
    });
  });
}

// glibc hands large blocks back to the system at once. Training frees and takes the same ones at every step,
// and would spend a fifth of its time on page faults.
void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
#endif
}

}  // namespace

Cpu::Cpu(const std::string& isa, int threads, bool patient)
    : kernels(kernels_named(isa)), pool(threads, patient), dense(kernels, pool) {}

PackedMatrix::PackedMatrix(Array<const uint8_t, 1> data, Format format, int outputs, int inputs)
    : memory(data), view(matrix_in(data.data(), data.size(), format, outputs, inputs)) {}

Layers::Layers(int hidden, int heads, int kv_heads, int context, float epsilon, Gains frequencies,
               const std::vector<Parts>& layers, bool half_cache)
    : weights{hidden, heads, kv_heads, context, epsilon, copy_of(frequencies), {}}, half_cache(half_cache) {
  for (auto& [attention_norm, qkv, out, mlp_norm, gate_up, down] : layers)
    weights.layers.push_back(
        {copy_of(attention_norm), copy_of(mlp_norm), keep(qkv), keep(out), keep(gate_up), keep(down)});
}

std::vector<TreeInput> trees_of(Feeds feeds) {
  std::vector<TreeInput> trees;
  for (auto& [cache, tokens, parents, scored] : feeds)
    trees.push_back({cache, std::move(tokens), std::move(parents), scored});
  return trees;
}

void bind_cpu(nb::module_& module) {
  module.attr("PANEL") = kPanel;
  nb::enum_<Format>(module, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("q8", Format::q8)
      .value("q4", Format::q4);
  module.def("packed_bytes", checked_bytes);
  module.def("keep_freed_memory", keep_freed_memory);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::class_<Cpu>(module, "Cpu")
      .def(nb::init<const std::string&, int, bool>(), "isa"_a, "threads"_a, "patient"_a = true)
      .def("pack", pack, "rows"_a, "first"_a, "outputs"_a, "format"_a, "out"_a.noconvert())
      .def("unpack", unpack, "matrix"_a, "rows"_a, "out"_a.noconvert())
      .def("multiply", multiply, "left"_a, "right"_a, "out"_a.noconvert())
      .def("top_k", top_k, "logits"_a, "tokens"_a.noconvert(), "probabilities"_a.noconvert())
      .def("fork", [](Cpu& cpu, const KvCache& cache,
                      int length) { return cpu.exclusively([&] { return new KvCache(cache, length); }); })
      .def("stream", stream);
  nb::class_<PackedMatrix>(module, "PackedMatrix").def(nb::init<Array<const uint8_t, 1>, Format, int, int>());
  nb::class_<KvCache>(module, "KvCache")
      .def_prop_ro("length", &KvCache::length)
      .def_prop_ro("bytes", &KvCache::bytes)
      .def_prop_ro("token_bytes", &KvCache::token_bytes);
  nb::class_<Layers>(module, "Layers")
      .def(nb::init<int, int, int, int, float, Gains, const std::vector<Layers::Parts>&, bool>(), "hidden"_a, "heads"_a,
           "kv_heads"_a, "context"_a, "epsilon"_a, "frequencies"_a, "layers"_a, "half_cache"_a);
}

}  // namespace forerun

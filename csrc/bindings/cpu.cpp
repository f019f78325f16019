// Python's view of the kernels. Everything that arrives is checked, here and in the other
// bindings, so a caller's mistake is an exception and never a crash.
#include "bindings/cpu.h"

#include <nanobind/stl/string.h>

#include "checks.h"
#include "runtime/dispatch.h"
#include "weights/repack.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

constexpr int kMaxDimension = 1 << 24;

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : usable_kernels())
    if (name == kernels->name && enable(*kernels)) return *kernels;
  throw std::invalid_argument("this CPU cannot run the kernels '" + name + "'");
}

size_t checked_bytes(Format format, int64_t outputs, int64_t inputs) {
  if (outputs < 1 || inputs < 1 || outputs > kMaxDimension || inputs > kMaxDimension)
    throw std::invalid_argument("a matrix needs from 1 to 2^24 rows and columns");
  require(!has_spans(format) || inputs % (kSpan * kBlock) == 0, "the rows of a K format are whole spans of 256");
  return packed_bytes({nullptr, format, static_cast<int>(outputs), static_cast<int>(inputs)});
}

Matrix matrix_in(const uint8_t* data, size_t size, Format format, int outputs, int inputs) {
  if (size != checked_bytes(format, outputs, inputs) || reinterpret_cast<uintptr_t>(data) % sizeof(float))
    throw std::invalid_argument("the buffer does not fit the packed matrix");
  return {const_cast<uint8_t*>(data), format, outputs, inputs};  // only packing writes, and its buffer is not const
}

using Strided = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;

// Fills the matrix's rows from `first` on, which are whole panels or its last rows. `fill` takes the first of a
// panel's rows among these, and the panel.
template <class Fill>
bool fill_panels(Cpu& cpu, const Matrix& matrix, int first, size_t rows, Fill fill) {
  int64_t end = first + static_cast<int64_t>(rows);
  require(first >= 0 && first % kPanel == 0 && end <= matrix.outputs && (end % kPanel == 0 || end == matrix.outputs),
          "the rows to pack are not whole panels of the matrix");
  std::atomic<bool> ok = true;
  cpu.exclusively([&] {
    cpu.pool.run(ceil_div(rows, kPanel), [&](int panel, int) {
      if (!fill(size_t(panel) * kPanel, first / kPanel + panel)) ok = false;
    });
  });
  return ok;
}

bool pack(Cpu& cpu, Array<const float, 2> rows, int first, int outputs, Format format, Array<uint8_t, 1> out) {
  require(format <= Format::q4, "nothing is quantised to GGUF's formats");
  Matrix matrix = matrix_in(out.data(), out.size(), format, outputs, std::min<size_t>(rows.shape(1), INT_MAX));
  return fill_panels(cpu, matrix, first, rows.shape(0), [&](size_t row, int panel) {
    return cpu.kernels.pack_panel({rows.data() + row * matrix.inputs, matrix.inputs, 1}, matrix, panel);
  });
}

bool repack(Cpu& cpu, Array<const uint8_t, 2> rows, int first, int outputs, int inputs, Format format,
            Array<uint8_t, 1> out) {
  Matrix matrix = matrix_in(out.data(), out.size(), format, outputs, inputs);
  size_t row_bytes = gguf_row_bytes(format, inputs);
  require(row_bytes && rows.shape(1) == row_bytes, "these are not GGUF's rows of this format and width");
  return fill_panels(cpu, matrix, first, rows.shape(0),
                     [&](size_t row, int panel) { return repack_panel(rows.data() + row * row_bytes, matrix, panel); });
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

// The products of these panels of the matrix only, one after another.
void linear(Cpu& cpu, const PackedMatrix& matrix, Array<const int32_t, 1> panels, Array<const float, 2> in,
            nb::ndarray<float, nb::ndim<2>, nb::device::cpu> out) {
  size_t rows = in.shape(0), inputs = matrix.view.inputs, outputs = panels.size() * kPanel;
  require(in.shape(1) == inputs && out.shape(0) == rows && out.shape(1) == outputs, "the rows do not fit the matrix");
  require_tokens({panels.data(), panels.size()}, ceil_div(matrix.view.outputs, kPanel));
  if (!rows || !outputs) return;
  require(out.stride(1) == 1 && (rows == 1 || out.stride(0) >= int64_t(outputs)),
          "the products need rows of their own");
  cpu.exclusively([&] {
    Rows padded;
    padded.reserve(rows, inputs);
    for (size_t row = 0; row < rows; ++row) std::copy_n(in.data() + row * inputs, inputs, padded[row]);
    Linear(cpu.kernels, cpu.pool, 0, Activation::silu)
        .chosen(padded, rows, nullptr, matrix.view, {panels.data(), panels.size()},
                {out.data(), size_t(out.stride(0))});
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

}  // namespace

Cpu::Cpu(const std::string& isa, int threads, bool spin)
    : kernels(kernels_named(isa)), pool(threads, spin), dense(kernels, pool) {}

PackedAdapter::PackedAdapter(Array<const uint8_t, 4> down, Array<const uint8_t, 3> up, Array<const int, 1> firsts)
    : down(down), up(up), firsts(firsts) {
  size_t line = down.shape(3);
  require((line == kPanel * sizeof(float) || line == kPanel * sizeof(BFloat)) && up.shape(2) == line &&
              up.shape(0) == firsts.size() && std::max(down.size(), up.size()) / line * kPanel <= INT_MAX,
          "an adapter's factors do not agree");
  view = {down.data(),        up.data(),          line == kPanel * sizeof(float) ? Format::f32 : Format::bf16,
          firsts.data(),      int(down.shape(0)), int(down.shape(1)) * kPanel,
          int(down.shape(2)), int(up.shape(0)),   int(up.shape(1))};
  for (int first : std::span(firsts.data(), firsts.size()))
    require(first >= 0 && first <= view.ranks - view.depth, "an adapter's second factor reads past its first");
}

PackedMatrix PackedMatrix::adapted(Array<const uint8_t, 4> down, Array<const uint8_t, 3> up,
                                   Array<const int, 1> firsts) const {
  PackedMatrix copy = *this;
  copy.adapter = std::make_shared<PackedAdapter>(down, up, firsts);
  copy.view.adapter = &copy.adapter->view;
  return copy;
}

PackedMatrix::PackedMatrix(Array<const uint8_t, 1> data, Format format, int outputs, int inputs)
    : memory(data), view(matrix_in(data.data(), data.size(), format, outputs, inputs)) {}

std::vector<TreeInput> trees_of(Feeds feeds) {
  std::vector<TreeInput> trees;
  for (auto& [cache, tokens, parents, n_logits, computed] : feeds)
    trees.push_back({cache, std::move(tokens), std::move(parents), n_logits, computed});
  return trees;
}

void bind_cpu(nb::module_& module) {
  module.attr("PANEL") = kPanel;
  nb::enum_<Format>(module, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("q8", Format::q8)
      .value("q4", Format::q4)
      .value("q8_0", Format::q8_0)
      .value("q4_1", Format::q4_1)
      .value("q5_0", Format::q5_0)
      .value("q5_1", Format::q5_1)
      .value("iq4_nl", Format::iq4_nl)
      .value("mxfp4", Format::mxfp4)
      .value("iq4_xs", Format::iq4_xs)
      .value("q2_k", Format::q2_k)
      .value("q3_k", Format::q3_k)
      .value("q4_k", Format::q4_k)
      .value("q5_k", Format::q5_k)
      .value("q6_k", Format::q6_k);
  module.def("packed_bytes", checked_bytes);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::class_<Cpu>(module, "Cpu")
      .def(nb::init<const std::string&, int, bool>(), "isa"_a, "threads"_a, "patient"_a = true)
      .def("pack", pack, "rows"_a, "first"_a, "outputs"_a, "format"_a, "out"_a.noconvert())
      .def("repack", repack, "rows"_a, "first"_a, "outputs"_a, "inputs"_a, "format"_a, "out"_a.noconvert())
      .def("unpack", unpack, "matrix"_a, "rows"_a, "out"_a.noconvert())
      .def("linear", linear, "matrix"_a, "panels"_a, "rows"_a, "out"_a.noconvert())
      .def("multiply", multiply, "left"_a, "right"_a, "out"_a.noconvert())
      .def("top_k", top_k, "logits"_a, "tokens"_a.noconvert(), "probabilities"_a.noconvert())
      .def("fork", [](Cpu& cpu, const KvCache& cache,
                      int length) { return cpu.exclusively([&] { return new KvCache(cache, length); }); })
      .def("stream", stream);
  nb::class_<PackedMatrix>(module, "PackedMatrix")
      .def(nb::init<Array<const uint8_t, 1>, Format, int, int>())
      .def("adapted", &PackedMatrix::adapted, "down"_a, "up"_a, "firsts"_a);
}

}  // namespace forerun

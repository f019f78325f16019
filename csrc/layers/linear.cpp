#include "layers/linear.h"

#include <algorithm>

#include "checks.h"

namespace forerun {
namespace {

constexpr int kAdapterPiece = 256;  // inputs

FactorProduct down_product(const Adapter& adapter, int expert, RowSpan left, int rows, int first, int depth,
                           float* out) {
  size_t start = size_t(expert) * adapter.ranks * adapter.inputs + size_t(first) * kPanel;
  return {left.first,
          left.stride,
          rows,
          depth,
          adapter.down,
          adapter.format,
          start,
          size_t(adapter.inputs) * kPanel,
          adapter.ranks / kPanel,
          out,
          size_t(adapter.ranks)};
}

}  // namespace

void Rows::reserve(int rows, size_t width) {
  stride_ = (width + kBlock - 1) / kBlock * kBlock + kPanel;  // never a power of two, which would thrash the cache
  lines_.resize(std::max(lines_.size(), std::max(rows, 1) * stride_ / kPanel));
}

std::vector<float> padded_gains(std::span<const float> gains) {
  std::vector<float> padded(round_up(gains.size(), kBlock));
  std::ranges::copy(gains, padded.begin());
  return padded;
}

void check_adapter(const Matrix& matrix, int outputs, int inputs, int experts) {
  const Adapter* adapter = matrix.adapter;
  require(!adapter || (adapter->panels == ceil_div(outputs, kPanel) && adapter->inputs == inputs &&
                       adapter->experts == experts),
          "an adapter does not fit its matrix");
}

void Linear::add_reduced(const Adapter& adapter, int expert, RowSpan in, int count, const float* gain, int first,
                         int end, float* out) const {
  constexpr int kRowsAtOnce = 24;
  float gained[kRowsAtOnce][kAdapterPiece];
  for (; first < end; first += kAdapterPiece)
    for (int start = 0; start < count; start += kRowsAtOnce) {
      int rows = std::min(kRowsAtOnce, count - start), depth = std::min(kAdapterPiece, end - first);
      for (int row = 0; row < rows && gain; ++row)
        for (int i = 0; i < depth; ++i) gained[row][i] = in[start + row][first + i] * gain[first + i];
      RowSpan left = gain ? RowSpan(gained[0], kAdapterPiece) : RowSpan(in[start] + first, in.stride);
      kernels.multiply_factor(down_product(adapter, expert, left, rows, first, depth, out + start * adapter.ranks));
    }
}

void Linear::embed(const Matrix& table, int token, float* out) const {
  kernels.unpack_row(table, token, out);
  if (!table.adapter) return;
  const Adapter& adapter = *table.adapter;
  std::vector<float> reduced(adapter.ranks);
  float one = 1;
  kernels.multiply_factor(down_product(adapter, 0, {&one, 0}, 1, token, 1, reduced.data()));
  kernels.multiply_factor({reduced.data(), 0, 1, adapter.depth, adapter.up, adapter.format, 0,
                           size_t(adapter.depth) * kPanel, adapter.panels, out, 0});
}

// A first factor has too few outputs to share among threads, so its inputs are shared: in pieces of one size, whose
// sums are added in order, so that the bits do not depend on the threads.
const float* Linear::reduce(RowSpan in, int count, const float* gain, const Matrix& weights) {
  if (!weights.adapter) return nullptr;
  check_adapter(weights, weights.outputs, weights.inputs);
  int pieces = ceil_div(weights.inputs, kAdapterPiece);
  size_t size = size_t(count) * weights.adapter->ranks;
  reduced_.resize(std::max(reduced_.size(), pieces * size));
  pool.run(pieces, [&](int piece, int) {
    int first = piece * kAdapterPiece;
    std::fill_n(&reduced_[piece * size], size, 0);
    add_reduced(*weights.adapter, 0, in, count, gain, first, std::min(weights.inputs, first + kAdapterPiece),
                &reduced_[piece * size]);
  });
  for (int piece = 1; piece < pieces; ++piece)
    for (size_t i = 0; i < size; ++i) reduced_[i] += reduced_[piece * size + i];
  return reduced_.data();
}

EncodedRows Linear::encode(RowSpan in, int count, const float* gain, const Matrix& weights, float scale) {
  encoded_.reserve(count, weights.inputs);
  scales_.resize(count);
  EncodedRows encoded{reinterpret_cast<uint8_t*>(encoded_[0]), scales_.data(), count};
  constexpr int kLeastBlocks = 64;  // fewer are not worth another thread's cache misses
  int blocks = ceil_div(weights.inputs, kBlock), unit = blocks_per_scale(weights.format), units = blocks / unit;
  int tasks = std::clamp<int64_t>(int64_t{blocks} * count / kLeastBlocks, 1, std::min(units, pool.size()));
  pool.run(tasks, [&](int task, int) {
    for (int row = 0; row < count; ++row)
      kernels.encode(in[row], gain, weights.format, units * task / tasks * unit, units * (task + 1) / tasks * unit,
                     encoded, row);
    // The norm's factor is the same for a whole row, so it can wait until after the product.
    for (int row = task; row < count; row += tasks)
      scales_[row] = gain ? scale * kernels.inverse_rms(in[row], weights.inputs, epsilon) : scale;
  });
  return encoded;
}

int Linear::task_panels(int panels) const { return panels >= 4 * pool.size() ? 2 : 1; }

void Linear::multiply(Product product, RowSpan in, const float* gain, int panels) {
  product.reduced = reduce(in, product.rows.count, gain, product.weights);
  int own = product.epilogue == Epilogue::gate ? 1 : task_panels(panels);  // a gate's panel is a pair already
  pool.run(ceil_div(panels, own),
           [&](int task, int) { kernels.multiply(product, task * own, std::min(panels, (task + 1) * own)); });
}

void Linear::operator()(RowSpan in, int count, const float* gain, const Matrix& weights, Epilogue epilogue, RowSpan out,
                        float scale) {
  if (count == 0) return;
  Product product{weights, encode(in, count, gain, weights, scale), epilogue, out.first, out.stride, activation};
  int panels = ceil_div(weights.outputs, kPanel) / (epilogue == Epilogue::gate ? 2 : 1);
  multiply(product, in, gain, panels);
}

void Linear::capped(RowSpan in, int count, const float* gain, const Matrix& weights, float cap, RowSpan out) {
  if (count == 0) return;
  Product product{weights, encode(in, count, gain, weights, 1), cap ? Epilogue::soft_cap : Epilogue::store, out.first,
                  out.stride};
  product.cap = cap;
  multiply(product, in, gain, ceil_div(weights.outputs, kPanel));
}

void Linear::chosen(RowSpan in, int count, const float* gain, const Matrix& weights, std::span<const int> panels,
                    RowSpan out) {
  if (count == 0) return;
  EncodedRows encoded = encode(in, count, gain, weights, 1);
  pool.run(panels.size(), [&](int place, int) {
    kernels.multiply({weights, encoded, Epilogue::store, out.first, out.stride, activation, panels[place] - place},
                     place, place + 1);
  });
}

void Linear::gated(RowSpan in, int count, const float* gain, std::span<const Matrix> gate_up, RowSpan out) {
  bool apart = gate_up.size() == 2;
  if (apart) (*this)(in, count, gain, gate_up[0], Epilogue::store, out);
  (*this)(in, count, gain, gate_up.back(), apart ? Epilogue::gate_by_out : Epilogue::gate, out);
}

}  // namespace forerun

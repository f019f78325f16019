#include "layers/linear.h"

#include <algorithm>

namespace forerun {

void Rows::reserve(int rows, size_t width) {
  stride_ = (width + kBlock - 1) / kBlock * kBlock + kPanel;  // never a power of two, which would thrash the cache
  lines_.resize(std::max(lines_.size(), std::max(rows, 1) * stride_ / kPanel));
}

std::vector<float> padded_gains(std::span<const float> gains) {
  std::vector<float> padded(round_up(gains.size(), kBlock));
  std::ranges::copy(gains, padded.begin());
  return padded;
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

void Linear::multiply(const Product& product, int panels) {
  int own = product.epilogue == Epilogue::gate ? 1 : task_panels(panels);  // a gate's panel is a pair already
  pool.run(ceil_div(panels, own),
           [&](int task, int) { kernels.multiply(product, task * own, std::min(panels, (task + 1) * own)); });
}

void Linear::operator()(RowSpan in, int count, const float* gain, const Matrix& weights, Epilogue epilogue, RowSpan out,
                        float scale) {
  if (count == 0) return;
  Product product{weights, encode(in, count, gain, weights, scale), epilogue, out.first, out.stride, activation};
  int panels = ceil_div(weights.outputs, kPanel) / (epilogue == Epilogue::gate ? 2 : 1);
  multiply(product, panels);
}

void Linear::capped(RowSpan in, int count, const float* gain, const Matrix& weights, float cap, RowSpan out) {
  if (count == 0) return;
  Product product{weights, encode(in, count, gain, weights, 1), cap ? Epilogue::soft_cap : Epilogue::store, out.first,
                  out.stride};
  product.cap = cap;
  multiply(product, ceil_div(weights.outputs, kPanel));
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

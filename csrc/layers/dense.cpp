#include "layers/dense.h"

#include <algorithm>
#include <array>

namespace forerun {
namespace {

constexpr int kRowsAtOnce = 96;  // encoded, they stay in a core's own cache while the weights stream past

}  // namespace

bool DenseMatmul::operator()(const DenseView& left, const DenseView& right, RowSpan out) {
  Matrix weights{nullptr, Format::q8, right.rows, right.columns};
  packed_.reserve(1, packed_bytes(weights) / sizeof(float) + 1);
  weights.data = reinterpret_cast<uint8_t*>(packed_[0]);
  int panels = ceil_div(right.rows, kPanel);
  std::atomic<bool> ok = true;
  pool_.run(panels, [&](int panel, int) {
    const float* rows = right.data + panel * kPanel * right.row_stride;
    if (!kernels_.pack_panel({rows, right.row_stride, right.column_stride}, weights, panel)) ok = false;
  });
  if (!ok) return false;

  size_t blocks = ceil_div(left.columns, kBlock);
  gathered_.reserve(pool_.size() * kPanel, left.columns);
  encoded_.reserve(pool_.size(), blocks * kRowsAtOnce * sizeof(ByteInput) / sizeof(float));
  std::array<float, kRowsAtOnce> ones;
  ones.fill(1);
  int chunks = ceil_div(left.rows, kRowsAtOnce);
  int shares = std::min(ceil_div(3 * (pool_.size() - 1) + 1, chunks), panels);  // of a chunk, to keep all threads busy
  pool_.run(chunks * shares, [&](int task, int thread) {
    int first = task / shares * kRowsAtOnce, share = task % shares;
    EncodedRows encoded{reinterpret_cast<uint8_t*>(encoded_[thread]), ones.data(),
                        std::min(kRowsAtOnce, left.rows - first)};
    encode(left, first, encoded, thread);
    kernels_.multiply({weights, encoded, Epilogue::store, out[first], out.stride}, int64_t{panels} * share / shares,
                      int64_t{panels} * (share + 1) / shares);
  });
  return true;
}

void DenseMatmul::encode(const DenseView& left, int first, const EncodedRows& encoded, int thread) {
  int padded = round_up(left.columns, kBlock);
  bool in_place = left.column_stride == 1 && padded == left.columns;
  RowSpan gathered(gathered_, thread * kPanel);
  for (int start = 0; start < encoded.count; start += kPanel) {
    int count = std::min(kPanel, encoded.count - start);
    const float* rows = left.data + (first + start) * left.row_stride;
    // Sixteen rows at a time, so that a transposed matrix is read in whole cache lines.
    for (int column = 0; column < padded && !in_place; ++column)
      for (int row = 0; row < count; ++row)
        gathered[row][column] = column < left.columns ? rows[row * left.row_stride + column * left.column_stride] : 0;
    for (int row = 0; row < count; ++row)
      kernels_.encode(in_place ? rows + row * left.row_stride : gathered[row], nullptr, Format::q8, 0, padded / kBlock,
                      encoded, start + row);
  }
}

}  // namespace forerun

#include "layers/slot_convolution.h"

#include <algorithm>

namespace forerun {

bool SlotConvolution::fits(int width) const {
  return taps > 0 && std::ssize(base) == int64_t{2} * taps * width && projection.inputs == width &&
         projection.outputs % (2 * taps) == 0 && width % groups() == 0;
}

Rows& SlotConvolver::before(Linear& linear, const SlotConvolution& weights, const PassLayout& pass, Rows& hidden,
                            const std::vector<float>& norm) {
  int rows = pass.rows(), width = weights.projection.inputs;
  normed_.reserve(rows, width), computed_.reserve(rows, weights.projection.outputs);
  for (int row = 0; row < rows; ++row) {
    std::copy_n(hidden[row], width, normed_[row]);
    rms_norm(linear.kernels, normed_[row], width, norm, linear.epsilon);
  }
  linear(normed_, rows, nullptr, weights.projection, Epilogue::store, computed_);
  convolve(weights, 0, pass, normed_);
  return normed_;
}

void SlotConvolver::convolve(const SlotConvolution& weights, int side, const PassLayout& pass, Rows& rows) {
  int width = weights.projection.inputs, groups = weights.groups(), size = width / groups;
  for (const PassLayout::Tree& block : pass.trees)
    // From the last slot to the first, so that each reads earlier ones that are still unchanged.
    for (int row = block.row_of(block.nodes - 1); row >= block.first_row; --row)
      for (int tap = 0; tap < std::min(weights.taps, row - block.first_row + 1); ++tap) {
        size_t kernel = side * weights.taps + tap;
        const float *in = rows[row - tap], *base = &weights.base[kernel * width];
        float* out = rows[row];
        for (int group = 0; group < groups; ++group) {
          float own = computed_[row][kernel * groups + group];
          for (int i = group * size; i < (group + 1) * size; ++i) out[i] = (tap ? out[i] : 0) + (base[i] + own) * in[i];
        }
      }
}

}  // namespace forerun

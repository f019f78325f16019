// Products of two float matrices on the 8-bit kernels, for training: about twice as fast as in float32.
#pragma once

#include "layers/linear.h"

namespace forerun {

struct DenseView {
  const float* data;
  int rows, columns;
  ptrdiff_t row_stride, column_stride;
};

// Not thread-safe.
class DenseMatmul {
 public:
  DenseMatmul(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  // out = left * transposed(right). A row of `out` has room for whole panels. The scales of `right` are float16,
  // so it must not be tiny, as gradients are. Returns false if `right` holds a value that is not finite.
  bool operator()(const DenseView& left, const DenseView& right, RowSpan out);

 private:
  void encode(const DenseView& left, int first, const EncodedRows& encoded, int thread);

  const Kernels& kernels_;
  ThreadPool& pool_;
  Rows packed_;
  Rows gathered_, encoded_;  // for each thread
};

}  // namespace forerun

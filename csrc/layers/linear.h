// A linear layer: activations times packed weights on a pool of threads, with the RMSNorm before it fused in.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/thread_pool.h"

namespace forerun {

// A matrix of floats whose rows start on cache lines and are padded with zeros to whole blocks.
// Its memory only grows, and the padding holds for one width only.
class Rows {
 public:
  void reserve(int rows, size_t width);
  float* operator[](int row) { return lines_[row * stride_ / kPanel].values; }
  size_t stride() const { return stride_; }

 private:
  struct alignas(64) Line {
    float values[kPanel];
  };
  std::vector<Line> lines_;
  size_t stride_ = 0;
};

// Strided, so that a part of a wider matrix will do.
struct RowSpan {
  RowSpan(float* first, size_t stride) : first(first), stride(stride) {}
  RowSpan(Rows& rows, int from = 0) : first(rows[from]), stride(rows.stride()) {}

  float* operator[](int row) const { return first + row * stride; }

  float* first;
  size_t stride;
};

// A norm's gains, padded like a row.
std::vector<float> padded_gains(std::span<const float> gains);

// Throws unless the matrix's adapter, if any, has these sizes.
void check_adapter(const Matrix& matrix, int outputs, int inputs, int experts = 1);

// RMSNorm of `size` values, in place. A norm that the model lacks has no gains, and changes nothing.
inline void rms_norm(const Kernels& kernels, float* values, int size, std::span<const float> gains, float epsilon) {
  if (gains.empty()) return;
  float factor = kernels.inverse_rms(values, size, epsilon);
  for (int i = 0; i < size; ++i) values[i] = values[i] * factor * gains[i];
}

class Linear {
 public:
  Linear(const Kernels& kernels, ThreadPool& pool, float epsilon, Activation activation)
      : kernels(kernels), pool(pool), epsilon(epsilon), activation(activation) {}

  // out (epilogue)= scale * weights * the first `count` rows of `in`, normalised first if there is a gain.
  void operator()(RowSpan in, int count, const float* gain, const Matrix& weights, Epilogue epilogue, RowSpan out,
                  float scale = 1);
  // Stores logits, under a soft cap unless that is 0.
  void capped(RowSpan in, int count, const float* gain, const Matrix& weights, float cap, RowSpan out);
  // Stores the products of these panels only, one after another, and without any adapter.
  void chosen(RowSpan in, int count, const float* gain, const Matrix& weights, std::span<const int> panels,
              RowSpan out);
  // The first half of a gated MLP. `gate_up` is one matrix with their panels interleaved, or the two apart.
  void gated(RowSpan in, int count, const float* gain, std::span<const Matrix> gate_up, RowSpan out);

  // Adds to `out` the product of an adapter's first factor, from input `first` up to `end`, with rows after their
  // gains.
  void add_reduced(const Adapter& adapter, int expert, RowSpan in, int count, const float* gain, int first, int end,
                   float* out) const;
  // A token's row of a table. An adapter of the table has an input for each token.
  void embed(const Matrix& table, int token, float* out) const;

  // How many of so many panels one task takes: two are faster, as long as every thread gets several tasks.
  int task_panels(int panels) const;

  const Kernels& kernels;
  ThreadPool& pool;
  const float epsilon;
  const Activation activation;

 private:
  EncodedRows encode(RowSpan in, int count, const float* gain, const Matrix& weights, float scale);
  const float* reduce(RowSpan in, int count, const float* gain, const Matrix& weights);
  void multiply(Product product, RowSpan in, const float* gain, int panels);

  Rows encoded_;
  std::vector<float> scales_, reduced_;
};

}  // namespace forerun

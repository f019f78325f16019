// What the bindings of models and heads share: threads, and weights that Python owns.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <string>

#include "bindings/arrays.h"
#include "layers/decoder_stack.h"
#include "layers/dense.h"

namespace forerun {

// Kernels and threads. The lock is taken without the GIL, and guards the models that use them too.
struct Cpu {
  Cpu(const std::string& isa, int threads, bool spin);

  template <class Body>
  auto exclusively(Body body) {
    nanobind::gil_scoped_release release;
    std::lock_guard guard(lock);
    return body();
  }

  const Kernels& kernels;
  ThreadPool pool;
  DenseMatmul dense;
  std::mutex lock;
};

struct PackedMatrix {
  PackedMatrix(Array<const uint8_t, 1> data, Format format, int outputs, int inputs);

  Array<const uint8_t, 1> memory;
  Matrix view;
};

using Gains = Array<const float, 1>;

inline std::vector<float> copy_of(const Gains& values) { return {values.data(), values.data() + values.size()}; }

// Keeps Python's buffers alive for as long as the views that it returns are in use.
class MatrixRefs {
 public:
  Matrix operator()(const PackedMatrix& matrix) { return retained_.emplace_back(matrix).view; }

  std::vector<Matrix> operator()(const std::vector<PackedMatrix>& matrices) {
    std::vector<Matrix> views;
    for (const PackedMatrix& matrix : matrices) views.push_back((*this)(matrix));
    return views;
  }

 private:
  std::vector<PackedMatrix> retained_;
};

// The weights of a DecoderStack.
struct Layers {
  DecoderStack on(Cpu& cpu) const { return {weights, cache_type, cpu.kernels, cpu.pool}; }

  MatrixRefs retain;
  StackWeights weights;
  CacheType cache_type;
};

using Feeds = std::vector<std::tuple<KvCache*, std::vector<int>, std::vector<int>, int, int>>;

std::vector<TreeInput> trees_of(Feeds feeds);

}  // namespace forerun

// What the bindings of models and heads share: threads, and weights that Python owns.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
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

struct PackedAdapter {
  // The factors are as in Adapter, with each last row as bytes.
  PackedAdapter(Array<const uint8_t, 4> down, Array<const uint8_t, 3> up, Array<const int, 1> firsts);

  Array<const uint8_t, 4> down;
  Array<const uint8_t, 3> up;
  Array<const int, 1> firsts;
  Adapter view;
};

struct PackedMatrix {
  PackedMatrix(Array<const uint8_t, 1> data, Format format, int outputs, int inputs);

  PackedMatrix adapted(Array<const uint8_t, 4> down, Array<const uint8_t, 3> up, Array<const int, 1> firsts) const;

  Array<const uint8_t, 1> memory;
  std::shared_ptr<PackedAdapter> adapter;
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

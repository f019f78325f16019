// The products of a LoRA's two factors.
#pragma once

#include "kernels/kernels.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

template <class T>
void multiply_factor_of(const FactorProduct& product, ptrdiff_t ahead) {
  multiply_floats<T>({product.left, product.left_stride, reinterpret_cast<const T*>(product.factor) + product.first,
                      kPanel, product.panel_stride, product.depth, product.out, product.out_stride, ahead},
                     product.rows, product.panels);
}

inline void multiply_factor(const FactorProduct& product) {
  constexpr ptrdiff_t kAhead = 2048;  // bytes
  (product.format == Format::f32 ? multiply_factor_of<float> : multiply_factor_of<BFloat>)(product, kAhead);
}

// So that it has come by the time that the panels' own weights have been read.
inline void prefetch_adapter(const Adapter& adapter, int panel, int panels) {
  size_t bytes = size_t(adapter.depth) * kPanel * (adapter.format == Format::f32 ? sizeof(float) : sizeof(BFloat));
  for (size_t at = 0; at < panels * bytes; at += kCacheLine) prefetch(adapter.up + panel * bytes, at);
}

inline void add_adapter(const Product& product, int panel, int first, int count, Vector* sums) {
  const Adapter& adapter = *product.weights.adapter;
  multiply_factor({product.reduced + size_t(first) * adapter.ranks + adapter.firsts[panel], size_t(adapter.ranks),
                   count, adapter.depth, adapter.up, adapter.format, size_t(panel) * adapter.depth * kPanel, 0, 1,
                   reinterpret_cast<float*>(sums), kPanel});
}

}  // namespace forerun::FORERUN_ISA

// DFlash2's short convolution over the slots of a block, before and after a layer's attention or its MLP.
#pragma once

#include "layers/linear.h"
#include "layers/pass_layout.h"

namespace forerun {

// A weight is the sum of a fixed one for its channel, and one for its group of channels that each slot computes.
struct SlotConvolution {
  Matrix projection;        // to [before or after][tap][group]
  std::vector<float> base;  // [before or after][tap][channel]
  int taps;

  int groups() const { return projection.outputs / (2 * taps); }
  bool fits(int width) const;
};

class SlotConvolver {
 public:
  // The convolution of the rows after their norm.
  Rows& before(Linear& linear, const SlotConvolution& weights, const PassLayout& pass, Rows& hidden,
               const std::vector<float>& norm);
  // In place, with the weights that `before` has computed.
  void after(const SlotConvolution& weights, const PassLayout& pass, Rows& rows) { convolve(weights, 1, pass, rows); }

 private:
  void convolve(const SlotConvolution& weights, int side, const PassLayout& pass, Rows& rows);

  Rows normed_, computed_;
};

}  // namespace forerun

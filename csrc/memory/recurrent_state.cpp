#include "memory/recurrent_state.h"

#include <algorithm>

#include "system/system.h"

namespace forerun {

RecurrentState::RecurrentState(const StateShape& shape) : shape_(shape) {
  if (shape.layers) committed_ = zeroed_pages(bytes());
}

float* RecurrentState::input(int layer, int node) const {
  if (node < 0) return matrices(layer) + shape_.matrices + size_t(shape_.history + node) * shape_.width;
  return &inputs_[(size_t(node) * shape_.layers + layer) * shape_.width];
}

void RecurrentState::reserve(int nodes, int kept) {
  if (!shape_.layers) return;
  size_t node_floats = size_t(shape_.layers) * shape_.width;
  std::unique_ptr<float[]> inputs(new float[nodes * node_floats]);  // left unwritten, for the threads to touch
  std::copy_n(inputs_.get(), kept * node_floats, inputs.get());
  inputs_ = std::move(inputs);
}

}  // namespace forerun

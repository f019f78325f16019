// What a sequence's recurrent layers remember, and their inputs at the nodes of its last tree.
#pragma once

#include <cstdint>
#include <memory>

namespace forerun {

struct StateShape {
  int layers = 0;
  size_t matrices = 0;  // floats, in one layer
  int history = 0;      // how many of a layer's last inputs are kept
  int width = 0;        // of an input

  bool operator==(const StateShape&) const = default;
};

class RecurrentState {
 public:
  explicit RecurrentState(const StateShape& shape);

  size_t bytes() const { return shape_.layers * layer_floats() * sizeof(float); }
  // The same committed state, in the same memory for as long as neither changes.
  RecurrentState fork() const { return {shape_, committed_}; }
  // Where a commit may write: this memory, unless a fork holds it too.
  RecurrentState successor() const { return committed_.use_count() == 1 ? fork() : RecurrentState(shape_); }

  const std::shared_ptr<uint8_t>& memory() const { return committed_; }
  float* matrices(int layer) const { return reinterpret_cast<float*>(committed_.get()) + layer * layer_floats(); }
  // Node -1 is the last committed token, -2 the one before it, and so on.
  float* input(int layer, int node) const;
  // Makes room for a tree's inputs, and keeps those of its first nodes.
  void reserve(int nodes, int kept);

 private:
  RecurrentState(const StateShape& shape, std::shared_ptr<uint8_t> committed)
      : shape_(shape), committed_(std::move(committed)) {}

  size_t layer_floats() const { return shape_.matrices + size_t(shape_.history) * shape_.width; }

  StateShape shape_;
  std::shared_ptr<uint8_t> committed_;
  std::unique_ptr<float[]> inputs_;  // [node][layer]
};

}  // namespace forerun

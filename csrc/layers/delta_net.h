// Gated DeltaNet (Yang et al., arXiv 2412.06464) over trees. A pass leaves the committed state as it is, and keeps its
// inputs. A commit replays the accepted path from those, by the same arithmetic, so the bits are plain decoding's.
#pragma once

#include "layers/linear.h"
#include "memory/recurrent_state.h"

namespace forerun {

constexpr int kMaxTaps = 16;

// A layer's projection gives a row of the outputs' gates, and then the input that RecurrentState keeps: each value
// head's beta, each one's time step, and the channels of the queries, the keys and the values.
struct DeltaShape {
  int key_heads, value_heads, key_dim, value_dim, taps;
  bool tiled;  // the value heads take the key heads in turn, and not each for a group of neighbours

  int values() const { return value_heads * value_dim; }
  int channels() const { return 2 * key_heads * key_dim + values(); }
  int input_width() const { return 2 * value_heads + channels(); }
  StateShape state(int layers) const { return {layers, size_t(values()) * key_dim, taps - 1, input_width()}; }

  bool operator==(const DeltaShape&) const = default;
};

struct DeltaNet {
  DeltaShape shape;
  std::vector<float> convolution;       // [tap][channel]; the last tap is for the token itself
  std::vector<float> rates, step_bias;  // [value head]; the state decays by exp(rate * softplus(step + bias))
  std::vector<float> norm;              // of each head's output

  bool fits() const;
};

class Recurrence {
 public:
  Recurrence(const Kernels& kernels, ThreadPool& pool, float epsilon)
      : kernels_(kernels), pool_(pool), epsilon_(epsilon) {}

  // A pass is laid out by one call of `add` for each tree, in the order of their rows. `computed` is as in TreeInput.
  void clear() { walks_.clear(), nodes_.clear(), rows_.clear(), places_ = 0; }
  void add(RecurrentState& state, std::span<const int> parents, int computed);
  // Fills `mixed` from the projection's rows. `layer` counts the recurrent ones.
  void run(const DeltaNet& net, int layer, Rows& projected);
  // The path must be one from the root of the state's last tree.
  void commit(std::span<const DeltaNet* const> nets, RecurrentState& state, std::span<const int> path);

  Rows mixed;  // [row]

 private:
  struct Node {
    int input;   // its number in the tree
    int parent;  // within the walk, or -1
    int place;   // of its state, in a thread's scratch. A parent's last child takes over the parent's
  };
  struct Walk {
    RecurrentState* state;
    int first_node, nodes;
    int computed, first_row;  // the nodes from `computed` on have rows
  };
  struct Row {
    RecurrentState* state;
    int node;
  };

  void reserve(const DeltaShape& shape);
  void prepare(const DeltaNet& net, int layer, int head, const Walk& walk, int node, float* out) const;
  void advance(const DeltaNet& net, int layer, int head, const Walk& walk, int thread, const RecurrentState* next);
  void norm_and_gate(const DeltaNet& net, float* values, const float* gates) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  float epsilon_;
  std::vector<Walk> walks_;
  std::vector<Node> nodes_;
  std::vector<Row> rows_;
  int places_ = 0;
  Rows prepared_, states_;  // [thread]
};

}  // namespace forerun

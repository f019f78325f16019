// Recurrent layers over trees. A pass leaves the committed state as it is, and keeps its inputs. A commit replays the
// accepted path from those, by the same arithmetic, so the bits are plain decoding's.
#pragma once

#include <array>

#include "layers/linear.h"
#include "layers/recurrent_mixer.h"

namespace forerun {

class Recurrence {
 public:
  Recurrence(const Kernels& kernels, ThreadPool& pool, float epsilon)
      : kernels_(kernels), pool_(pool), epsilon_(epsilon) {}

  // A pass is laid out by one call of `add` for each tree, in the order of their rows. `computed` is as in TreeInput.
  void clear() { walks_.clear(), nodes_.clear(), rows_.clear(), places_ = 0; }
  void add(RecurrentState& state, std::span<const int> parents, int computed);
  // Fills `mixed` from the projection's rows. `layer` counts the recurrent ones.
  void run(const RecurrentMixer& mixer, int layer, Rows& projected);
  // The path must be one from the root of the state's last tree.
  void commit(std::span<const RecurrentMixer* const> mixers, RecurrentState& state, std::span<const int> path);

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
    int walk, node;
  };
  // Value heads that share a key head, whose keys and queries are then convolved once.
  struct Heads {
    int key_head, first, count, step;
  };
  // A node's input, after those of the tokens before it.
  using Taps = std::array<const float*, kMaxTaps>;

  void plan(const RecurrentShape& shape, int states);
  Taps taps_of(const RecurrentShape& shape, int layer, const Walk& walk, int node) const;
  void convolve(const RecurrentMixer& mixer, const Taps& taps, int channel, int size, float* out) const;
  void run_convolution(const RecurrentMixer& mixer, int layer, Rows& projected);
  void prepare_keys(const RecurrentMixer& mixer, int layer, int key_head, const Walk& walk, int thread);
  void prepare_values(const RecurrentMixer& mixer, int layer, int head, const Walk& walk, int thread);
  void advance(const RecurrentMixer& mixer, int layer, int head, const Walk& walk, int thread,
               const RecurrentState* next);
  void finish_head(const RecurrentMixer& mixer, int head, const Walk& walk, int thread, Rows& projected);

  const Kernels& kernels_;
  ThreadPool& pool_;
  float epsilon_;
  std::vector<Walk> walks_;
  std::vector<Node> nodes_;
  std::vector<Row> rows_;
  std::vector<Heads> tasks_;
  int places_ = 0;
  Rows prepared_, states_;  // [thread]
};

}  // namespace forerun

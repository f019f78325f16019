// A batch of trees, and which rows of a pass their nodes take.
#pragma once

#include "memory/kv_cache.h"

namespace forerun {

struct TreeInput {
  KvCache* cache;
  std::vector<int> tokens;
  std::vector<int> parents;  // -1 for the root, which comes first; a parent precedes its children
  int n_logits;              // how many of the last nodes need an output
  int computed = 0;          // how many of the first nodes the cache holds from its last pass, which this one extends

  int rows() const { return static_cast<int>(tokens.size()) - computed; }
};

// The token of each row of a pass.
std::vector<int> new_tokens(const std::vector<TreeInput>& trees);

// It points into the trees that it was made for.
class PassLayout {
 public:
  // A tree's nodes from `first_node` on have a row each.
  struct Tree {
    KvCache* cache;
    TreeLayout layout;
    int first_node, nodes, first_row;

    int row_of(int node) const { return first_row + node - first_node; }
  };

  // With `flat`, every node counts as a root.
  void lay_out(const std::vector<TreeInput>& inputs, int max_context, bool flat);
  // Leaves rows to the output nodes only.
  void narrow(const std::vector<TreeInput>& inputs);
  int rows() const { return static_cast<int>(positions.size()); }

  std::vector<Tree> trees;
  std::vector<const KvCache*> caches;  // [row]
  std::vector<int> positions;          // [row]
  std::vector<int> output_rows;        // [output]
  int slots = 0;                       // of the longest cache, with its tree

 private:
  void assign_rows(const std::vector<TreeInput>& inputs, bool outputs_only);

  std::vector<int> depths_, prefix_lengths_;  // [node]
};

}  // namespace forerun

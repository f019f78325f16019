#include "layers/pass_layout.h"

#include "checks.h"

namespace forerun {

std::vector<int> new_tokens(const std::vector<TreeInput>& trees) {
  std::vector<int> tokens;
  for (const TreeInput& tree : trees)
    tokens.insert(tokens.end(), tree.tokens.begin() + tree.computed, tree.tokens.end());
  return tokens;
}

void PassLayout::lay_out(const std::vector<TreeInput>& inputs, int max_context, bool flat) {
  depths_.clear(), prefix_lengths_.clear(), slots = 0;
  for (const TreeInput& tree : inputs) {
    int root = depths_.size(), nodes = tree.tokens.size();
    for (int node = 0; node < nodes; ++node) {
      int parent = root + tree.parents[node], depth = node && !flat ? depths_[parent] + 1 : 0;
      require(tree.cache->length() + depth < max_context, "a node lies past the end of the context");
      depths_.push_back(depth);
      prefix_lengths_.push_back(depth == node ? node + 1 : prefix_lengths_[parent]);
    }
    slots = std::max(slots, tree.cache->length() + nodes);
  }
  assign_rows(inputs, false);
}

void PassLayout::narrow(const std::vector<TreeInput>& inputs) { assign_rows(inputs, true); }

void PassLayout::assign_rows(const std::vector<TreeInput>& inputs, bool outputs_only) {
  trees.clear(), caches.clear(), positions.clear(), output_rows.clear();
  for (int root = 0; const TreeInput& tree : inputs) {
    int past = tree.cache->length(), nodes = tree.tokens.size(), first_output = nodes - tree.n_logits;
    int first = outputs_only ? first_output : tree.computed;
    if (first < nodes)
      trees.push_back(
          {tree.cache, {past, tree.parents.data(), &depths_[root], &prefix_lengths_[root]}, first, nodes, rows()});
    for (int node = first; node < nodes; ++node) {
      if (node >= first_output) output_rows.push_back(rows());
      caches.push_back(tree.cache), positions.push_back(past + depths_[root + node]);
    }
    root += nodes;
  }
}

}  // namespace forerun

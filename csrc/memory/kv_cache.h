// One sequence's paged KV cache. Pages are allocated as it grows, and freed with the last cache that shares them.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "memory/recurrent_state.h"
#include "runtime/thread_pool.h"

namespace forerun {

struct CacheShape {
  int layers, heads, head_dim;
  bool half;
  StateShape recurrent = {};

  bool operator==(const CacheShape&) const = default;
};

class KvCache {
 public:
  explicit KvCache(const CacheShape& shape);
  // A cache of the first `length` tokens of another. Full pages never change again, so the two share them.
  // A recurrent state cannot be wound back, so with one that must be all the tokens.
  KvCache(const KvCache& source, int length);
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;

  const CacheShape& shape() const { return shape_; }
  int length() const { return length_; }
  size_t bytes() const { return pages_.size() * page_bytes_; }
  size_t token_bytes() const { return page_bytes_ / kPageSlots; }
  HeadCache head(int layer, int head) const;

  // Makes room for a tree's nodes behind the cached tokens, in place of any earlier tree.
  // The first `kept` are those of that tree.
  void reserve(int nodes, int kept = 0);
  // Records that the pass has stored the nodes of the tree with these parents.
  void set_tree(const std::vector<int>& parents) { parents_ = parents; }
  // Whether that tree starts with nodes of these parents.
  bool holds(std::span<const int> parents) const {
    return parents.size() <= parents_.size() && std::equal(parents.begin(), parents.end(), parents_.begin());
  }
  void check_path(const std::vector<int>& path) const;
  // Keeps the keys and values of a path from that tree's root down, and drops the other nodes.
  void commit(const std::vector<int>& path, ThreadPool& pool);

  RecurrentState recurrent;

 private:
  KvCache(const CacheShape& shape, RecurrentState state);

  CacheShape shape_;
  size_t key_bytes_, head_bytes_, page_bytes_;
  std::vector<uint8_t*> pages_;
  std::vector<std::shared_ptr<uint8_t>> owners_;  // [page]
  std::vector<int> parents_;
  int length_ = 0;
};

}  // namespace forerun

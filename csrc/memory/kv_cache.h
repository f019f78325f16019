// One sequence's paged KV cache. Pages are allocated as it grows, and freed with the last cache that shares them.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "memory/kv_pages.h"
#include "memory/recurrent_state.h"
#include "runtime/thread_pool.h"

namespace forerun {

struct CacheShape {
  PageShape pages[2];  // [sliding]
  CacheType type;
  StateShape recurrent = {};

  bool attends() const { return pages[0].layers || pages[1].layers; }
  bool operator==(const CacheShape&) const = default;
};

class KvCache {
 public:
  explicit KvCache(const CacheShape& shape);
  // A cache of the first `length` tokens of another, which must be at least its `earliest`.
  KvCache(const KvCache& source, int length);
  // One of `length` tokens whose memory is still to be filled, and whose window has let go of `dropped` pages.
  KvCache(const CacheShape& shape, int length, int dropped);
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;

  const CacheShape& shape() const { return shape_; }
  int length() const { return length_; }
  size_t bytes() const { return pages_[0].bytes() + pages_[1].bytes(); }
  size_t token_bytes(bool sliding) const { return pages_[sliding].token_bytes(); }
  // How far it can be wound back: a recurrent state not at all, and a window only a little.
  int earliest() const { return recurrent.bytes() ? length_ : pages_[1].earliest(); }
  const KvPages& pages(bool sliding) const { return pages_[sliding]; }
  HeadCache head(bool sliding, int layer, int head) const { return pages_[sliding].head(layer, head); }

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
  bool is_long = false;  // its text is past LongRoPE's original context, so all its positions turn at the other pace

 private:
  KvCache(const CacheShape& shape, RecurrentState state);

  CacheShape shape_;
  KvPages pages_[2];  // [sliding]
  std::vector<int> parents_;
  int length_ = 0;
};

}  // namespace forerun

#include "memory/kv_cache.h"

#include <algorithm>

#include "checks.h"
#include "memory/pages.h"

namespace forerun {
namespace {

template <class T>
void move_slot(const HeadCache& cache, int from, int to) {
  T *source = key_at<T>(cache, from), *target = key_at<T>(cache, to);
  for (int i = 0; i < cache.head_dim; ++i) target[i * kPanel] = source[i * kPanel];
  std::copy_n(value_at<T>(cache, from), cache.head_dim, value_at<T>(cache, to));
}

}  // namespace

KvCache::KvCache(const CacheShape& shape) : KvCache(shape, RecurrentState(shape.recurrent)) {}

KvCache::KvCache(const CacheShape& shape, RecurrentState state) : recurrent(std::move(state)), shape_(shape) {
  size_t column = kPageSlots * (shape.half ? sizeof(Half) : sizeof(float));
  key_bytes_ = column * shape.head_dim;
  head_bytes_ = key_bytes_ + column * round_up(shape.head_dim, kPanel);
  page_bytes_ = std::max<size_t>(head_bytes_ * shape.layers * shape.heads, 1);  // heads may have no layers
}

KvCache::KvCache(const KvCache& source, int length) : KvCache(source.shape_, source.recurrent.fork()) {
  require(length >= 0 && length <= source.length_, "a cache has fewer tokens than are asked of it");
  require(length == source.length_ || !recurrent.bytes(), "a cache with a recurrent state can only be forked whole");
  int full = length / kPageSlots;
  pages_.assign(source.pages_.begin(), source.pages_.begin() + full);
  owners_.assign(source.owners_.begin(), source.owners_.begin() + full);
  length_ = length;
  reserve(0);
  if (length % kPageSlots) std::copy_n(source.pages_[full], page_bytes_, pages_[full]);
}

HeadCache KvCache::head(int layer, int head) const {
  size_t start = (size_t(layer) * shape_.heads + head) * head_bytes_;
  return {pages_.data(), start, start + key_bytes_, shape_.head_dim, shape_.half};
}

void KvCache::reserve(int nodes, int kept) {
  parents_.clear();
  recurrent.reserve(nodes, kept);
  size_t needed = ceil_div(length_ + nodes, kPageSlots);
  pages_.reserve(needed);
  while (pages_.size() < needed) {
    owners_.push_back(zeroed_pages(page_bytes_));
    pages_.push_back(owners_.back().get());
  }
}

void KvCache::check_path(const std::vector<int>& path) const {
  for (int parent = -1; int node : path) {
    require(node >= 0 && node < std::ssize(parents_) && parents_[node] == parent,
            "the nodes to keep are not a path from the root of the last tree");
    parent = node;
  }
}

void KvCache::commit(const std::vector<int>& path, ThreadPool& pool) {
  check_path(path);
  int count = path.size();
  if (count && path.back() >= count)
    pool.run(shape_.layers * shape_.heads, [&](int task, int) {
      HeadCache cache = head(task / shape_.heads, task % shape_.heads);
      for (int depth = 0; depth < count; ++depth)
        if (path[depth] != depth)
          (shape_.half ? move_slot<Half> : move_slot<float>)(cache, length_ + path[depth], length_ + depth);
    });
  length_ += count;
  parents_.clear();
}

}  // namespace forerun

#include "memory/kv_cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "checks.h"

namespace forerun {
namespace {

template <class T>
void move_slot(const HeadCache& cache, int from, int to) {
  T *source = key_at<T>(cache, from), *target = key_at<T>(cache, to);
  for (int i = 0; i < cache.head_dim; ++i) target[i * kPanel] = source[i * kPanel];
  std::copy_n(value_at<T>(cache, from), cache.head_dim, value_at<T>(cache, to));
}

}  // namespace

KvCache::KvCache(const CacheShape& shape) : shape_(shape) {
  size_t column = kPageSlots * (shape.half ? sizeof(Half) : sizeof(float));
  key_bytes_ = column * shape.head_dim;
  head_bytes_ = key_bytes_ + column * round_up(shape.head_dim, kPanel);
  page_bytes_ = std::max<size_t>(head_bytes_ * shape.layers * shape.heads, 1);  // heads may have no layers
}

KvCache::KvCache(const KvCache& source, int length) : KvCache(source.shape_) {
  require(length >= 0 && length <= source.length_, "a cache has fewer tokens than are asked of it");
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

void KvCache::reserve(int nodes) {
  parents_.clear();
  size_t needed = ceil_div(length_ + nodes, kPageSlots);
  pages_.reserve(needed);
  while (pages_.size() < needed) {
    // Mapped rather than allocated: it arrives zeroed and goes back to the system when freed.
    void* page = mmap(nullptr, page_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(page, page_bytes_, MADV_HUGEPAGE);
#endif
    owners_.push_back({static_cast<uint8_t*>(page), [bytes = page_bytes_](uint8_t* page) { munmap(page, bytes); }});
    pages_.push_back(owners_.back().get());
  }
}

void KvCache::commit(const std::vector<int>& path, ThreadPool& pool) {
  int count = static_cast<int>(path.size()), parent = -1;
  for (int node : path) {
    require(node >= 0 && node < std::ssize(parents_) && parents_[node] == parent,
            "the nodes to keep are not a path from the root of the last tree");
    parent = node;
  }
  if (parent >= count)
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

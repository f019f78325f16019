#include "memory/kv_cache.h"

#include <algorithm>

#include "checks.h"

namespace forerun {
namespace {

template <class T>
void move_slot(const HeadCache& cache, int from, int to) {
  T *source = key_at<T>(cache, from), *target = key_at<T>(cache, to);
  for (int i = 0; i < cache.head_dim; ++i) target[i * kPanel] = source[i * kPanel];
  std::copy_n(value_at<T>(cache, from), cache.head_dim, value_at<T>(cache, to));
}

void move_byte_slot(const HeadCache& cache, int from, int to) {
  for (int first = 0; first < cache.head_dim; first += kBlock) {
    IntegerBlock source = byte_keys(cache, from, first), target = byte_keys(cache, to, first);
    target.scales[to % kPanel] = source.scales[from % kPanel];
    for (int line = 0; line < kBlockCodes; line += kCacheLine)
      std::copy_n(source.codes + line + from % kPanel * 4, 4, target.codes + line + to % kPanel * 4);
  }
  uint8_t *source = byte_values(cache, from, 0), *target = byte_values(cache, to, 0);
  for (int i = 0; i < round_up(cache.head_dim, kBlock); ++i) target[value_place(to, i)] = source[value_place(from, i)];
  *value_scale(cache, to) = *value_scale(cache, from);
}

}  // namespace

KvCache::KvCache(const CacheShape& shape) : KvCache(shape, RecurrentState(shape.recurrent)) {}

KvCache::KvCache(const CacheShape& shape, RecurrentState state)
    : recurrent(std::move(state)), shape_(shape), pages_{{shape.pages[0], shape.type}, {shape.pages[1], shape.type}} {}

KvCache::KvCache(const KvCache& source, int length) : KvCache(source.shape_, source.recurrent.fork()) {
  require(length >= 0 && length <= source.length_, "a cache has fewer tokens than are asked of it");
  require(length == source.length_ || !recurrent.bytes(), "a cache with a recurrent state can only be forked whole");
  require(length >= source.earliest(), "a cache no longer holds the window of so few tokens");
  for (bool sliding : {false, true}) pages_[sliding].share(source.pages_[sliding], length);
  length_ = length, is_long = source.is_long;
  reserve(0);
}

KvCache::KvCache(const CacheShape& shape, int length, int dropped) : KvCache(shape) {
  const PageShape& sliding = shape.pages[1];
  require(length >= 0 && dropped >= 0 && dropped <= length / kPageSlots && (!dropped || sliding.window),
          "a cache cannot have dropped so many pages");
  pages_[1].skip(dropped);
  require(length >= pages_[1].earliest(), "a cache would lack a part of its window");
  length_ = length;
  reserve(0);
}

void KvCache::reserve(int nodes, int kept) {
  parents_.clear();
  recurrent.reserve(nodes, kept);
  for (KvPages& pages : pages_) pages.reserve(length_ + nodes);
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
  auto move = shape_.type == CacheType::q8    ? move_byte_slot
              : shape_.type == CacheType::f16 ? move_slot<Half>
                                              : move_slot<float>;
  for (bool sliding : {false, true}) {
    const PageShape& shape = shape_.pages[sliding];
    if (!count || path.back() < count || !shape.layers) continue;
    pool.run(shape.layers * shape.heads, [&](int task, int) {
      HeadCache cache = head(sliding, task / shape.heads, task % shape.heads);
      for (int depth = 0; depth < count; ++depth)
        if (path[depth] != depth) move(cache, length_ + path[depth], length_ + depth);
    });
  }
  length_ += count;
  pages_[1].drop_behind(length_);
  parents_.clear();
}

}  // namespace forerun

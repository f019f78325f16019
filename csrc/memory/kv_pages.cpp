#include "memory/kv_pages.h"

#include <algorithm>

#include "system/system.h"

namespace forerun {

KvPages::KvPages(const PageShape& shape, CacheType type)
    : shape_(shape),
      type_(type),
      key_bytes_(key_chunk_bytes(type, shape.head_dim)),
      head_bytes_(key_bytes_ + value_chunk_bytes(type, shape.head_dim)),
      page_bytes_(head_bytes_ * shape.layers * shape.heads) {}

HeadCache KvPages::head(int layer, int head) const {
  size_t start = (size_t(layer) * shape_.heads + head) * head_bytes_;
  return {pages_.data(), start, start + key_bytes_, shape_.head_dim, type_};
}

void KvPages::share(const KvPages& source, int length) {
  if (!page_bytes_ || !length) return;
  int full = length / kPageSlots;
  pages_.assign(source.pages_.begin(), source.pages_.begin() + full);
  owners_.assign(source.owners_.begin(), source.owners_.begin() + full);
  dropped_ = source.dropped_;
  reserve(length);
  if (length % kPageSlots) std::copy_n(source.pages_[full], page_bytes_, pages_[full]);
}

void KvPages::reserve(int slots) {
  size_t needed = page_bytes_ ? ceil_div(slots, kPageSlots) : 0;
  pages_.reserve(needed);
  while (pages_.size() < needed) {
    owners_.push_back(zeroed_pages(page_bytes_));
    pages_.push_back(owners_.back().get());
  }
}

void KvPages::drop_behind(int length) {
  if (!shape_.window) return;
  for (; dropped_ < (length - shape_.window - kRewind) / kPageSlots; ++dropped_)
    owners_[dropped_].reset(), pages_[dropped_] = nullptr;
}

void KvPages::skip(int pages) { pages_.resize(dropped_ = pages), owners_.resize(pages); }

std::span<const std::shared_ptr<uint8_t>> KvPages::holding(int length) const {
  return std::span(owners_).first(page_bytes_ ? ceil_div(length, kPageSlots) : 0).subspan(dropped_);
}

}  // namespace forerun

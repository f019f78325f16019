// The keys and values of a sequence's layers of one kind, in pages. Those behind a sliding window are let go.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace forerun {

struct PageShape {
  int layers = 0, heads = 0, head_dim = 0;
  int window = 0;  // as in Attention

  bool operator==(const PageShape&) const = default;
};

// Tokens kept behind a window, so that a prompt that parts from an earlier one near its end can still reuse it.
constexpr int kRewind = 256;

class KvPages {
 public:
  KvPages(const PageShape& shape, CacheType type);

  size_t token_bytes() const { return page_bytes_ / kPageSlots; }
  size_t bytes() const { return (pages_.size() - dropped_) * page_bytes_; }
  // The fewest tokens whose window is still whole.
  int earliest() const { return dropped_ ? dropped_ * kPageSlots + shape_.window - 1 : 0; }
  HeadCache head(int layer, int head) const;

  // Starts from another's first `length` tokens. Full pages never change again, so the two share them.
  void share(const KvPages& source, int length);
  void reserve(int slots);
  void drop_behind(int length);
  // Starts from so many pages that are gone already.
  void skip(int pages);

  int dropped() const { return dropped_; }
  size_t page_bytes() const { return page_bytes_; }
  // Those that hold some of the first `length` tokens, after the dropped ones.
  std::span<const std::shared_ptr<uint8_t>> holding(int length) const;

 private:
  PageShape shape_;
  CacheType type_;
  size_t key_bytes_, head_bytes_, page_bytes_;
  std::vector<uint8_t*> pages_;
  std::vector<std::shared_ptr<uint8_t>> owners_;  // [page]
  int dropped_ = 0;                               // the first pages
};

}  // namespace forerun

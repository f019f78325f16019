// The loops over a vocabulary that would cost Python seconds.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>
#include <vector>

namespace nb = nanobind;

namespace forerun {
namespace {

// Up to `count` of GGUF's strings, as far as they lie whole in the data, and where the last one ends.
std::pair<nb::list, size_t> read_strings(nb::bytes data, size_t at, size_t count) {
  nb::list strings;
  for (uint64_t length; count > 0 && at <= data.size() && data.size() - at >= sizeof length; --count) {
    std::memcpy(&length, data.c_str() + at, sizeof length);
    if (length > data.size() - at - sizeof length) break;
    PyObject* text = PyUnicode_DecodeUTF8(data.c_str() + at + sizeof length, length, nullptr);
    if (!text) throw nb::python_error();
    strings.append(nb::steal(text));
    at += sizeof length + length;
  }
  return {strings, at};
}

using Text = std::string_view;
constexpr uint32_t kNever = UINT32_MAX;

// Millions of pieces are looked up, so each is known by a 64-bit hash alone, which takes one cache miss.
class Numbers {
 public:
  explicit Numbers(size_t count) : slots_(std::bit_ceil(3 * count / 2 + 1)) {}

  void set(uint64_t hash, uint32_t number) { slots_[place_of(hash)] = {hash, number}; }
  uint32_t operator[](uint64_t hash) const { return slots_[place_of(hash)].number; }

 private:
  struct Slot {
    uint64_t hash = 0;
    uint32_t number = kNever;
  };

  size_t place_of(uint64_t hash) const {
    for (size_t at = hash;; ++at)
      if (const Slot& slot = slots_[at &= slots_.size() - 1]; slot.number == kNever || slot.hash == hash) return at;
  }

  std::vector<Slot> slots_;
};

uint64_t hash_of(Text text) { return std::hash<Text>()(text); }
uint64_t hash_of(Text pair, size_t split) { return hash_of(pair) + split * 0x9E3779B97F4A7C15; }

// Where the two pieces meet whose merge makes this token from its characters, or 0 if none does. The best pair is
// always merged first, so within any text a token comes about just as it does on its own.
template <class RankOf>
size_t last_split(Text token, RankOf rank_of) {
  struct Piece {
    size_t start;
    uint32_t with_next = kNever;
  };
  std::vector<Piece> pieces;  // and one more, which marks the end
  pieces.reserve(token.size() + 1);
  for (size_t at = 0; at <= token.size(); ++at)
    if (at == token.size() || (token[at] & 0xC0) != 0x80) pieces.push_back({at});
  auto try_with_next = [&](size_t at) {
    size_t start = pieces[at].start;
    pieces[at].with_next = at + 2 < pieces.size() ? rank_of(token.substr(start, pieces[at + 2].start - start),
                                                            pieces[at + 1].start - start)
                                                  : kNever;
  };
  for (size_t at = 0; at < pieces.size(); ++at) try_with_next(at);
  while (pieces.size() > 3) {
    auto best = std::ranges::min_element(pieces, {}, &Piece::with_next);
    if (best->with_next == kNever) break;
    size_t at = best - pieces.begin();
    pieces.erase(best + 1);
    try_with_next(at);
    if (at > 0) try_with_next(at - 1);
  }
  return pieces.size() == 3 && pieces[0].with_next != kNever ? pieces[1].start : 0;
}

Numbers numbered(nb::list texts) {
  Numbers numbers(texts.size());
  for (uint32_t number = 0; nb::handle text : texts) numbers.set(hash_of(nb::cast<Text>(text)), number++);
  return numbers;
}

// For each of `joined`, which are best first, the pair of `tokens` that makes it, if any does. SentencePiece joins the
// neighbours that make the best token.
nb::list last_merges(nb::list joined, nb::list tokens) {
  Numbers ranks = numbered(joined), places = numbered(tokens);
  auto is_token = [&](Text piece) { return piece.size() > 4 || places[hash_of(piece)] != kNever; };  // or was merged
  auto rank_of = [&](Text pair, size_t split) {
    return is_token(pair.substr(0, split)) && is_token(pair.substr(split)) ? ranks[hash_of(pair)] : kNever;
  };
  nb::list pairs;
  for (nb::handle token : joined) {
    Text text = nb::cast<Text>(token);
    if (size_t split = last_split(text, rank_of))
      pairs.append(nb::make_tuple(text.substr(0, split), text.substr(split)));
  }
  return pairs;
}

// Whether each of BPE's merges, which are best first, is ever made from the characters of a text.
nb::list live_merges(nb::list merges) {
  std::vector<std::pair<std::string, size_t>> pairs;
  Numbers ranks(merges.size());
  for (nb::handle merge : merges) {
    auto [left, right] = nb::cast<std::pair<Text, Text>>(merge);
    auto& [text, split] = pairs.emplace_back(std::string(left).append(right), left.size());
    ranks.set(hash_of(text, split), pairs.size() - 1);
  }
  nb::list live;
  for (auto& [text, split] : pairs)
    live.append(last_split(text, [&](Text pair, size_t at) { return ranks[hash_of(pair, at)]; }) == split);
  return live;
}

}  // namespace

void bind_vocabulary(nb::module_& module) {
  module.def("read_strings", read_strings);
  module.def("last_merges", last_merges);
  module.def("live_merges", live_merges);
}

}  // namespace forerun

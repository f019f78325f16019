// The two loops over a vocabulary that would cost Python seconds at every start.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <bit>
#include <cstring>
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

// For each of `joined`, which are best first, the pair of `tokens` that makes it, if any does. SentencePiece joins the
// neighbours that make the best token, so within any text a token comes about just as it does on its own.
nb::list last_merges(nb::list joined, nb::list tokens) {
  // Millions of pieces are looked up, so a token is known by its 64-bit hash alone, which takes one cache miss.
  constexpr uint32_t kNever = UINT32_MAX;
  struct Slot {
    uint64_t hash = 0;
    uint32_t place = kNever, rank = kNever;  // among `tokens`, and among `joined`
  };
  std::vector<Slot> slots(std::bit_ceil(3 * tokens.size() / 2 + 1));
  auto slot_of = [&](std::string_view text) -> Slot& {
    for (uint64_t hash = std::hash<std::string_view>()(text), at = hash;; ++at)
      if (Slot& slot = slots[at & (slots.size() - 1)]; slot.place == kNever || slot.hash == hash) return slot;
  };
  for (uint32_t place = 0; nb::handle token : tokens) {
    auto text = nb::cast<std::string_view>(token);
    slot_of(text) = {std::hash<std::string_view>()(text), place++};
  }
  std::vector<std::string_view> texts;
  for (nb::handle token : joined)
    if (Slot& slot = slot_of(texts.emplace_back(nb::cast<std::string_view>(token))); slot.place != kNever)
      slot.rank = texts.size();
  struct Piece {
    size_t start;
    uint32_t place;
    Slot with_next;
  };
  nb::list pairs;
  std::vector<Piece> pieces;  // and one more, which marks the end
  for (std::string_view text : texts) {
    pieces.clear();
    for (size_t at = 0; at <= text.size(); ++at)
      if (at == text.size() || (text[at] & 0xC0) != 0x80) pieces.push_back({at, kNever, {}});
    auto find = [&](size_t first, size_t end) {
      return slot_of(text.substr(pieces[first].start, pieces[end].start - pieces[first].start));
    };
    auto try_with_next = [&](size_t at) {
      bool known = pieces[at].place != kNever && pieces[at + 1].place != kNever;
      pieces[at].with_next = known ? find(at, at + 2) : Slot{};
    };
    for (size_t at = 0; at + 1 < pieces.size(); ++at) pieces[at].place = find(at, at + 1).place;
    for (size_t at = 0; at + 1 < pieces.size(); ++at) try_with_next(at);
    while (pieces.size() > 3) {
      auto best = std::ranges::min_element(pieces, {}, [](const Piece& piece) { return piece.with_next.rank; });
      if (best->with_next.rank == kNever) break;
      size_t at = best - pieces.begin();
      best->place = best->with_next.place;
      pieces.erase(best + 1);
      try_with_next(at);
      if (at > 0) try_with_next(at - 1);
    }
    if (pieces.size() == 3 && pieces[0].with_next.rank != kNever)
      pairs.append(nb::make_tuple(tokens[pieces[0].place], tokens[pieces[1].place]));
  }
  return pairs;
}

}  // namespace

void bind_vocabulary(nb::module_& module) {
  module.def("read_strings", read_strings);
  module.def("last_merges", last_merges);
}

}  // namespace forerun

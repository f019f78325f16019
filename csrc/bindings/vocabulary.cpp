// The two loops over a vocabulary that would cost Python seconds at every start.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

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

// For each of `joined` in turn, every pair of `tokens` that makes it, the longest left part first. Stops past `most`.
nb::list pairs_that_make(nb::list joined, nb::list tokens, size_t most) {
  // Millions of pieces are looked up. A table of this size stays in the CPU's cache, and std::unordered_map does not.
  struct Slot {
    uint32_t check, place;  // counted from 1
  };
  std::vector<Slot> slots(std::bit_ceil(2 * tokens.size() + 1));
  std::vector<std::string_view> texts;
  auto slot_of = [&](std::string_view text) -> Slot& {
    size_t hash = std::hash<std::string_view>()(text);
    for (uint32_t check = hash >> 32;; ++hash) {
      Slot& slot = slots[hash & (slots.size() - 1)];
      if (!slot.place) slot.check = check;
      if (!slot.place || (slot.check == check && texts[slot.place - 1] == text)) return slot;
    }
  };
  for (nb::handle token : tokens) {
    Slot& slot = slot_of(texts.emplace_back(nb::cast<std::string_view>(token)));
    slot.place = texts.size();
  }
  nb::list pairs;
  for (nb::handle token : joined) {
    auto text = nb::cast<std::string_view>(token);
    for (ptrdiff_t cut = std::ssize(text) - 1; cut > 0 && pairs.size() <= most; --cut) {
      bool within_character = (text[cut] & 0xC0) == 0x80;
      uint32_t left = within_character ? 0 : slot_of(text.substr(0, cut)).place;
      if (uint32_t right = left ? slot_of(text.substr(cut)).place : 0)
        pairs.append(nb::make_tuple(tokens[left - 1], tokens[right - 1]));
    }
  }
  return pairs;
}

}  // namespace

void bind_vocabulary(nb::module_& module) {
  module.def("read_strings", read_strings);
  module.def("pairs_that_make", pairs_that_make);
}

}  // namespace forerun

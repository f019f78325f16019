// The two loops over a vocabulary that would cost Python seconds at every start.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include <cstring>
#include <unordered_map>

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
  std::unordered_map<std::string_view, nb::handle> known(2 * tokens.size());
  for (nb::handle token : tokens) known.emplace(nb::cast<std::string_view>(token), token);
  nb::list pairs;
  for (nb::handle token : joined) {
    auto text = nb::cast<std::string_view>(token);
    for (ptrdiff_t cut = std::ssize(text) - 1; cut > 0 && pairs.size() <= most; --cut)
      if (auto left = known.find(text.substr(0, cut)); left != known.end())
        if (auto right = known.find(text.substr(cut)); right != known.end())
          pairs.append(nb::make_tuple(left->second, right->second));
  }
  return pairs;
}

}  // namespace

void bind_vocabulary(nb::module_& module) {
  module.def("read_strings", read_strings);
  module.def("pairs_that_make", pairs_that_make);
}

}  // namespace forerun

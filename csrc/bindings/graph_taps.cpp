// Copies named tensors out of a graph of llama.cpp's library. The library asks about each of a pass's thousand nodes,
// which in Python would take milliseconds.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <string>
#include <vector>

namespace nb = nanobind;

namespace forerun {
namespace {

class GraphTaps {
 public:
  // The addresses of ggml_get_name, ggml_nbytes and ggml_backend_tensor_get.
  GraphTaps(uintptr_t name_of, uintptr_t size_of, uintptr_t read)
      : name_of_(reinterpret_cast<decltype(name_of_)>(name_of)),
        size_of_(reinterpret_cast<decltype(size_of_)>(size_of)),
        read_(reinterpret_cast<decltype(read_)>(read)) {}

  void watch(std::vector<std::string> names) {
    names_ = std::move(names);
    values_.assign(names_.size(), {});
  }

  // A long batch is computed in parts, whose rows follow each other.
  nb::bytes take(size_t tap) {
    std::string values = std::move(values_.at(tap));
    values_[tap].clear();
    return nb::bytes(values.data(), values.size());
  }

  // A ggml_backend_sched_eval_callback. It is first asked whether it wants a node, and then shown those that it did.
  static bool visit(void* tensor, bool asks, void* self) {
    auto& taps = *static_cast<GraphTaps*>(self);
    for (size_t tap = 0; tap < taps.names_.size(); ++tap) {
      if (taps.names_[tap] != taps.name_of_(tensor)) continue;
      if (asks) return true;
      std::string& values = taps.values_[tap];
      size_t held = values.size(), size = taps.size_of_(tensor);
      values.resize(held + size);
      if (size) taps.read_(tensor, values.data() + held, 0, size);
    }
    return !asks;
  }

 private:
  const char* (*name_of_)(const void*);
  size_t (*size_of_)(const void*);
  void (*read_)(const void*, void*, size_t, size_t);
  std::vector<std::string> names_, values_;
};

}  // namespace

void bind_graph_taps(nb::module_& module) {
  nb::class_<GraphTaps>(module, "GraphTaps")
      .def(nb::init<uintptr_t, uintptr_t, uintptr_t>())
      .def("watch", &GraphTaps::watch)
      .def("take", &GraphTaps::take)
      .def_prop_ro("callback", [](const GraphTaps&) { return reinterpret_cast<uintptr_t>(&GraphTaps::visit); })
      .def_prop_ro("address", [](const GraphTaps& taps) { return reinterpret_cast<uintptr_t>(&taps); });
}

}  // namespace forerun

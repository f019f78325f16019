// Python's view of the transformer.
#include <chrono>

#include "bindings/cpu.h"
#include "models/transformer.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

class Model {
 public:
  Model(Cpu& cpu, const Layers& layers, const PackedMatrix& embedding, float embedding_scale, Gains final_norm,
        const PackedMatrix& head, float logit_cap)
      : cpu_(cpu),
        retain_(layers.retain),
        transformer_(layers.on(cpu), retain_(embedding), embedding_scale, copy_of(final_norm), retain_(head),
                     logit_cap) {}

  KvCache* open() const { return new KvCache(transformer_.cache_shape()); }
  int logits_stride() const { return transformer_.logits_stride(); }

  void forward(Feeds feeds, Array<float, 2> logits, Transformer::Kept kept, const std::vector<int>& taps) {
    std::vector<TreeInput> trees = trees_of(std::move(feeds));
    auto polled = std::chrono::steady_clock::now();
    auto let_ctrl_c_in = [&] {
      if (std::chrono::steady_clock::now() - polled < std::chrono::milliseconds(100)) return;
      nb::gil_scoped_acquire acquire;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      polled = std::chrono::steady_clock::now();
    };
    cpu_.exclusively([&] { transformer_.forward(trees, {logits.data(), logits.size()}, let_ctrl_c_in, kept, taps); });
  }

  void states(Array<float, 3> out) {
    cpu_.exclusively([&] { transformer_.states({out.data(), out.size()}); });
  }

  void commit(KvCache& cache, const std::vector<int>& path) {
    cpu_.exclusively([&] { transformer_.commit(cache, path); });
  }

 private:
  Cpu& cpu_;
  MatrixRefs retain_;
  Transformer transformer_;
};

}  // namespace

void bind_model(nb::module_& module) {
  nb::enum_<Transformer::Kept>(module, "Kept")
      .value("output_nodes", Transformer::Kept::output_nodes)
      .value("all_taps", Transformer::Kept::all_taps)
      .value("all_nodes", Transformer::Kept::all_nodes);
  nb::class_<Model>(module, "Model")
      .def(nb::init<Cpu&, const Layers&, const PackedMatrix&, float, Gains, const PackedMatrix&, float>(), "cpu"_a,
           "layers"_a, "embedding"_a, "embedding_scale"_a, "final_norm"_a, "head"_a, "logit_cap"_a,
           nb::keep_alive<1, 2>())
      .def_prop_ro("logits_stride", &Model::logits_stride)
      .def("open", &Model::open)
      .def("forward", &Model::forward, "batch"_a, "logits"_a.noconvert(), "kept"_a = Transformer::Kept::all_nodes,
           "taps"_a = std::vector<int>())
      .def("states", &Model::states, "out"_a.noconvert())
      .def("commit", &Model::commit);
}

}  // namespace forerun

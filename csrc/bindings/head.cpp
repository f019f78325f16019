// Python's view of a draft head.
#include "models/head.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "bindings/cpu.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

using Matrices = std::map<std::string, PackedMatrix>;
using Vectors = std::map<std::string, Gains>;

class BoundHead {
 public:
  BoundHead(Cpu& cpu, const Layers& block, const HeadSpec& spec, const Matrices& matrices, const Vectors& vectors)
      : cpu_(cpu), retain_(block.retain), head_(block.on(cpu), spec, retained(matrices, vectors)) {}

  KvCache* open() const { return new KvCache(head_.cache_shape()); }

  void forward(int level, Feeds feeds, Array<const float, 2> states, Array<const float, 2> tokens,
               Array<float, 2> carried, Array<float, 2> outputs) {
    std::vector<TreeInput> trees = trees_of(std::move(feeds));
    cpu_.exclusively([&] {
      head_.forward(level, trees, {states.data(), states.size()}, {tokens.data(), tokens.size()},
                    {carried.data(), carried.size()}, {outputs.data(), outputs.size()});
    });
  }

  void commit(KvCache& cache, const std::vector<int>& path) {
    cpu_.exclusively([&] { head_.commit(cache, path); });
  }

 private:
  HeadWeights retained(const Matrices& matrices, const Vectors& vectors) {
    HeadWeights weights;
    for (auto& [name, matrix] : matrices) weights.matrices.emplace(name, retain_(matrix));
    for (auto& [name, values] : vectors) weights.vectors.emplace(name, copy_of(values));
    return weights;
  }

  Cpu& cpu_;
  MatrixRefs retain_;
  Head head_;
};

}  // namespace

void bind_head(nb::module_& module) {
  nb::enum_<Intake>(module, "Intake")
      .value("none", Intake::none)
      .value("add", Intake::add)
      .value("attention", Intake::attention)
      .value("mlp", Intake::mlp)
      .value("join", Intake::join)
      .value("beside", Intake::beside);
  nb::class_<HeadSpec>(module, "HeadSpec")
      .def(nb::init<int, int, int, float, Intake, Intake, int, int, int, bool, bool, bool>(), "state_width"_a,
           "token_width"_a, "state_part"_a, "input_epsilon"_a, "entry"_a, "decoder"_a, "groups"_a, "mlps"_a, "levels"_a,
           "residual_levels"_a, "normed_residual"_a, "carries_output"_a);
  nb::class_<BoundHead>(module, "Head")
      .def(nb::init<Cpu&, const Layers&, const HeadSpec&, const Matrices&, const Vectors&>(), nb::keep_alive<1, 2>())
      .def("open", &BoundHead::open)
      .def("forward", &BoundHead::forward, "level"_a, "batch"_a, "states"_a, "tokens"_a, "carried"_a.noconvert(),
           "outputs"_a.noconvert())
      .def("commit", &BoundHead::commit);
}

}  // namespace forerun

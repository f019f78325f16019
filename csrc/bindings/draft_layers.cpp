// Python's view of the layers of a block drafter, or of an assistant. What goes in and comes out is made there.
#include <algorithm>
#include <climits>

#include "bindings/cpu.h"
#include "checks.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

class DraftLayers {
 public:
  DraftLayers(Cpu& cpu, const Layers& layers) : cpu_(cpu), retain_(layers.retain), stack_(layers.on(cpu)) {
    require(stack_.layers() && !stack_.takes_joined(), "a drafter needs layers, with a norm before their attention");
  }

  KvCache* open() const { return new KvCache(stack_.cache_shape()); }

  void forward(Feeds feeds, Array<const float, 2> inputs, Array<float, 2> outputs) {
    std::vector<TreeInput> trees = trees_of(std::move(feeds));
    cpu_.exclusively([&] {
      begin(trees, inputs);
      size_t width = stack_.width();
      require(outputs.size() == stack_.n_outputs() * width, "the buffer does not fit the output nodes");
      stack_.run(trees, DecoderStack::Finish::all_nodes, [] {});
      for (int row = 0; row < stack_.n_outputs(); ++row)
        std::copy_n(stack_.outputs[row], width, outputs.data() + row * width);
    });
  }

  void add_context(Feeds feeds, Array<const float, 2> context, Gains norm) {
    std::vector<TreeInput> chains = trees_of(std::move(feeds));
    cpu_.exclusively([&] {
      begin(chains, context);
      stack_.add_context(chains, {norm.data(), norm.size()});
    });
  }

 private:
  void begin(const std::vector<TreeInput>& trees, const Array<const float, 2>& inputs) {
    stack_.begin(trees, INT_MAX);
    size_t width = stack_.width();
    require(inputs.shape(0) == size_t(stack_.rows()) && inputs.shape(1) == width, "each new node needs one row");
    for (int row = 0; row < stack_.rows(); ++row) std::copy_n(inputs.data() + row * width, width, stack_.hidden[row]);
  }

  Cpu& cpu_;
  MatrixRefs retain_;
  DecoderStack stack_;
};

}  // namespace

void bind_draft_layers(nb::module_& module) {
  nb::class_<DraftLayers>(module, "DraftLayers")
      .def(nb::init<Cpu&, const Layers&>(), nb::keep_alive<1, 2>())
      .def("open", &DraftLayers::open)
      .def("forward", &DraftLayers::forward, "batch"_a, "inputs"_a, "outputs"_a.noconvert())
      .def("add_context", &DraftLayers::add_context, "batch"_a, "context"_a, "norm"_a);
}

}  // namespace forerun

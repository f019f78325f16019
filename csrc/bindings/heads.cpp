// Python's view of trained heads.
#include "heads.h"

#include <nanobind/stl/optional.h>

#include "bindings/cpu.h"
#include "checks.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

using MergerParts = std::optional<std::tuple<Gains, PackedMatrix, std::optional<PackedMatrix>>>;
using HeadParts = std::vector<std::tuple<PackedMatrix, Gains>>;

Guesses guesses_in(Array<int32_t, 2>& tokens, Array<float, 2>& probabilities) {
  require(tokens.shape(0) <= kMaxRows && tokens.shape(1) >= 1 && tokens.shape(1) <= kMaxTopK &&
              probabilities.size() == tokens.size(),
          "heads make from 1 to 16 guesses for each of at most 1024 rows");
  return {tokens.data(), probabilities.data(), int(tokens.shape(0)), int(tokens.shape(1))};
}

class BoundHeads {
 public:
  BoundHeads(Cpu& cpu, const Layers& block, const PackedMatrix& model_head, const PackedMatrix& draft_head, int groups,
             bool residual, const MergerParts& entry, const MergerParts& merger, const HeadParts& heads)
      : cpu_(cpu),
        keep_(block.keep),
        heads_(block.on(cpu),
               {keep_(model_head), keep_(draft_head), groups, residual, kept(entry), kept(merger), kept(heads)}) {}

  KvCache* open() const { return new KvCache(heads_.cache_shape()); }

  void start(Feeds feeds, Array<const float, 2> states, Array<int32_t, 2> top, Array<float, 2> probabilities) {
    std::vector<TreeInput> runs = trees_of(std::move(feeds));
    cpu_.exclusively([&] { heads_.start(runs, {states.data(), states.size()}, guesses_in(top, probabilities)); });
  }

  void descend(const std::vector<int>& parents, const std::vector<int>& tokens, Array<int32_t, 2> top,
               Array<float, 2> probabilities) {
    cpu_.exclusively([&] { heads_.descend(parents, tokens, guesses_in(top, probabilities)); });
  }

 private:
  std::optional<Merger> kept(const MergerParts& parts) {
    if (!parts) return {};
    auto& [norm, input, key_value] = *parts;
    return Merger{copy_of(norm), keep_(input), key_value ? std::optional(keep_(*key_value)) : std::nullopt};
  }

  std::vector<Head> kept(const HeadParts& parts) {
    std::vector<Head> heads;
    for (auto& [linear, norm] : parts) heads.push_back({keep_(linear), copy_of(norm)});
    return heads;
  }

  Cpu& cpu_;
  Keeper keep_;
  Heads heads_;
};

}  // namespace

void bind_heads(nb::module_& module) {
  nb::class_<BoundHeads>(module, "Heads")
      .def(nb::init<Cpu&, const Layers&, const PackedMatrix&, const PackedMatrix&, int, bool, const MergerParts&,
                    const MergerParts&, const HeadParts&>(),
           "cpu"_a, "block"_a, "model_head"_a, "draft_head"_a, "groups"_a, "residual"_a, "entry"_a.none(),
           "merger"_a.none(), "heads"_a, nb::keep_alive<1, 2>())
      .def("open", &BoundHeads::open)
      .def("start", &BoundHeads::start, "runs"_a, "states"_a, "top"_a.noconvert(), "probabilities"_a.noconvert())
      .def("descend", &BoundHeads::descend, "parents"_a, "tokens"_a, "top"_a.noconvert(),
           "probabilities"_a.noconvert());
}

}  // namespace forerun

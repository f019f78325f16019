// Python's view of trained heads.
#include "models/heads.h"

#include <nanobind/stl/optional.h>

#include "bindings/cpu.h"
#include "checks.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

using MergerParts = std::optional<std::tuple<Gains, PackedMatrix, std::optional<PackedMatrix>>>;
using HeadParts = std::vector<std::tuple<PackedMatrix, Gains>>;

DraftTokens draft_tokens_in(Array<int32_t, 2>& tokens, Array<float, 2>& probabilities) {
  require(tokens.shape(0) <= kMaxRows && tokens.shape(1) >= 1 && tokens.shape(1) <= kMaxTopK &&
              probabilities.size() == tokens.size(),
          "heads make from 1 to 16 draft tokens for each of at most 1024 rows");
  return {tokens.data(), probabilities.data(), int(tokens.shape(0)), int(tokens.shape(1))};
}

class BoundHeads {
 public:
  BoundHeads(Cpu& cpu, const Layers& block, const PackedMatrix& model_head, const PackedMatrix& draft_head, int groups,
             bool residual, const MergerParts& entry, const MergerParts& merger, const HeadParts& heads)
      : cpu_(cpu),
        retain_(block.retain),
        heads_(block.on(cpu), {retain_(model_head), retain_(draft_head), groups, residual, retained(entry),
                               retained(merger), retained(heads)}) {}

  KvCache* open() const { return new KvCache(heads_.cache_shape()); }

  void start(Feeds feeds, Array<const float, 2> states, Array<int32_t, 2> top, Array<float, 2> probabilities) {
    std::vector<TreeInput> runs = trees_of(std::move(feeds));
    cpu_.exclusively([&] { heads_.start(runs, {states.data(), states.size()}, draft_tokens_in(top, probabilities)); });
  }

  void descend(const std::vector<int>& parents, const std::vector<int>& tokens, Array<int32_t, 2> top,
               Array<float, 2> probabilities) {
    cpu_.exclusively([&] { heads_.descend(parents, tokens, draft_tokens_in(top, probabilities)); });
  }

 private:
  std::optional<Merger> retained(const MergerParts& parts) {
    if (!parts) return {};
    auto& [norm, input, key_value] = *parts;
    return Merger{copy_of(norm), retain_(input), key_value ? std::optional(retain_(*key_value)) : std::nullopt};
  }

  std::vector<Head> retained(const HeadParts& parts) {
    std::vector<Head> heads;
    for (auto& [linear, norm] : parts) heads.push_back({retain_(linear), copy_of(norm)});
    return heads;
  }

  Cpu& cpu_;
  MatrixRefs retain_;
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

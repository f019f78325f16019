// Python's view of the `auto` drafter. The GIL is held throughout: no call takes long.
#include "draft/drafter.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "bindings/arrays.h"
#include "checks.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

using Tokens = std::vector<int>;

// One request's side of a drafter.
class Draft {
 public:
  Draft(Drafter& drafter, const Tokens& prediction, int prompt_length, float temperature, const Tokens& respellings)
      : drafter_(drafter),
        request_(checked(prediction), std::clamp(prompt_length, 0, 1 << 30), temperature, checked(respellings)) {}

  int length() const { return static_cast<int>(request_.ngrams.text().size()); }

  void extend(const Tokens& tokens) { drafter_.extend(request_, checked(tokens)); }

  // Starts on a tree: takes the sampler's draws for its first levels, and drops the last tree's rankings.
  void begin(std::vector<Array<const int32_t, 1>> noise) {
    require(length() > 0, "a tree needs a root");
    for (auto& values : noise)
      require(values.size() == size_t(drafter_.vocab_size()), "noise must cover the vocabulary");
    noise_ = std::move(noise);
    request_.noise.clear();
    for (auto& values : noise_) request_.noise.push_back(values.data());
    request_.network_nodes.clear();
    grown_with_ = {};
  }

  // The nodes that a network should run on next: their parents' places among all that it has been given for this tree,
  // their tokens, and the Expansion's numbers.
  auto expand(int nodes, float min_reach, const std::vector<float>& prices, int width, bool after_parent, int depth) {
    require(length() > 0 && std::ssize(prices) >= nodes - 1, "a tree needs a root, and a price for each other node");
    round_start_ = request_.network_nodes.size();
    Expansion expansion = drafter_.expand(request_, nodes, min_reach, {prices, width, after_parent, depth});
    grown_with_ = {nodes, min_reach};
    Tokens parents, tokens;
    for (const NetworkNode& node : std::span(request_.network_nodes).subspan(round_start_))
      parents.push_back(node.parent), tokens.push_back(node.token);
    return std::tuple(std::move(parents), std::move(tokens), expansion.promise, expansion.gain);
  }

  // Takes the network's top tokens after the nodes that `expand` has named.
  void add_rankings(Array<const int32_t, 2> top, Array<const float, 2> probabilities, int source) {
    require(round_start_ + top.shape(0) == request_.network_nodes.size(), "each node of a round needs one ranking");
    for (size_t index = round_start_; const Ranking& ranking : rankings(top, probabilities))
      request_.network_nodes[index++].ranking = ranking;
    request_.network = source == kDraftModel ? kDraftModel : kHeads;
    grown_with_ = {};
  }

  auto grow(int nodes, float min_reach) {
    require(length() > 0, "a tree needs a root");
    bool is_grown = std::exchange(grown_with_, {}) == std::pair(nodes, min_reach) && nodes > 0;
    DraftTree tree = is_grown ? request_.expanded : drafter_.grow(request_, nodes, min_reach);
    return std::tuple(std::move(tree.tokens), std::move(tree.parents), std::move(tree.reach), std::move(tree.sources));
  }

  void observe(const Tokens& tokens, const Tokens& parents, const Tokens& path, int last, Array<const int32_t, 2> top,
               Array<const float, 2> probabilities) {
    int nodes = static_cast<int>(checked(tokens).size());
    require_tree(parents, nodes);
    require(length() > 0 && top.shape(0) == tokens.size(), "a tree needs a root, and a ranking for each token");
    int parent = -1;
    for (int node : path)
      require(node >= 0 && node < nodes && parents[node] == std::exchange(parent, node), "not a path");
    require(!path.empty(), "not a path");
    drafter_.observe(request_, {tokens, parents, {}, {}, {}}, path, checked({&last, 1})[0],
                     rankings(top, probabilities));
  }

  void observe_prompt(int end, Array<const int32_t, 2> top, Array<const float, 2> probabilities) {
    require(end <= length() && end >= static_cast<int64_t>(top.shape(0)), "the rankings lie outside the text");
    drafter_.observe_prompt(request_, end, rankings(top, probabilities));
  }

 private:
  std::span<const int> checked(std::span<const int> tokens) const {
    require_tokens(tokens, drafter_.vocab_size());
    return tokens;
  }

  std::vector<Ranking> rankings(const Array<const int32_t, 2>& top, const Array<const float, 2>& probabilities) const {
    require(top.shape(1) == kRanks && probabilities.size() == top.size(), "a ranking has eight tokens");
    checked({top.data(), top.size()});
    std::vector<Ranking> rows(top.shape(0));
    for (size_t at = 0; at < top.size(); ++at) {
      float probability = probabilities.data()[at];
      rows[at / kRanks].tokens[at % kRanks] = top.data()[at];
      rows[at / kRanks].probabilities[at % kRanks] = probability > 0 ? std::min(probability, 1.f) : 0;  // NaN too
    }
    return rows;
  }

  Drafter& drafter_;
  RequestState request_;
  std::vector<Array<const int32_t, 1>> noise_;  // keeps alive what request_.noise points to
  size_t round_start_ = 0;                      // of the last round, in network_nodes
  std::pair<int, float> grown_with_;            // the limits of request_.expanded, while nothing has changed since
};

template <class T>
using View = nb::ndarray<nb::numpy, T, nb::c_contig>;

}  // namespace

void bind_drafter(nb::module_& module) {
  module.attr("RANKS") = kRanks;
  nb::class_<Drafter>(module, "Drafter")
      .def("__init__",
           [](Drafter* self, int vocab_size, size_t slots, unsigned uses) {
             require(vocab_size > 0 && vocab_size <= kMaxVocabSize, "the vocabulary must have from 1 to 2^20 tokens");
             nb::gil_scoped_release release;  // clearing the table takes as long as a pass
             new (self) Drafter(vocab_size, slots, uses);
           })
      .def_prop_ro("slots",
                   [](const Drafter& self) {
                     auto slots = self.table.slots();
                     return View<const uint8_t>(reinterpret_cast<const uint8_t*>(slots.data()),
                                                {slots.size(), sizeof(Slot)});
                   })
      .def_prop_ro("weights",
                   [](Drafter& self) { return View<float>(self.calibrator.weights.data(), {Calibrator::kWeights}); })
      .def_prop_rw(
          "tokens_seen", [](const Drafter& self) { return self.calibrator.tokens_seen; },
          [](Drafter& self, int64_t tokens_seen) {
            self.calibrator.tokens_seen = std::clamp<int64_t>(tokens_seen, 0, 1LL << 60);
          })
      .def("adopt", [](Drafter& self, Array<const uint8_t, 2> slots) {
        require(slots.shape(1) == sizeof(Slot), "a slot has 32 bytes");
        for (size_t index = 0; index < slots.shape(0); ++index) {
          Slot slot;
          std::memcpy(&slot, slots.data() + index * sizeof slot, sizeof slot);
          self.table.adopt(slot);
        }
      });
  nb::class_<Draft>(module, "Draft")
      .def(nb::init<Drafter&, const Tokens&, int, float, const Tokens&>(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("respellings") = Tokens(), nb::keep_alive<1, 2>())
      .def_prop_ro("length", &Draft::length)
      .def("extend", &Draft::extend)
      .def("begin", &Draft::begin)
      .def("expand", &Draft::expand)
      .def("add_rankings", &Draft::add_rankings)
      .def("grow", &Draft::grow)
      .def("observe", &Draft::observe)
      .def("observe_prompt", &Draft::observe_prompt);
}

}  // namespace forerun

// Drives the `auto` drafter through seeded requests, for ASan and UBSan, with ordinary inputs and extreme ones.
// Checks every tree, and prints the sources that had draft tokens accepted.
#include <limits>
#include <numeric>
#include <random>
#include <set>

#include "draft/drafter.h"
#include "tests/expect.h"

namespace {

using namespace forerun;
using Tokens = std::vector<int>;

constexpr unsigned kAllUses = 511;
constexpr int kSeeds = 60;

int accepted[kHeads + 1];  // [source]

class Scenario {
 public:
  explicit Scenario(int seed)
      : random_(seed),
        vocab_size_(one_of({1, 2, 7, 40, 300, 5000, kMaxVocabSize})),
        extreme_(seed % 2),
        drafter_(vocab_size_, one_of({4, 7, 64, 4096}), seed % 3 ? kAllUses : one_of({0u, below(512) + 0u})),
        noise_(vocab_size_ + 3) {
    for (int index = 0; index < std::min<int>(noise_.size(), 5003); ++index)
      noise_[index] = extreme_ ? one_of({0, -1, 1 << 23}) : below(1 << 24);
    if (extreme_) drafter_.calibrator.tokens_seen = one_of<int64_t>({0, 1LL << 60});
    if (seed % 8 == 7)  // the largest weights that a stored table may have
      for (float& weight : drafter_.calibrator.weights) weight = one_of({-999.f, 0.f, 999.f});
  }

  // Two requests take turns.
  void run(int steps) {
    RequestState requests[] = {start(), start()};
    for (int step = 0; step < steps; ++step) {
      RequestState& request = requests[below(4) == 0];
      if (below(12) == 0) drafter_.extend(request, text(below(4)));
      if (extreme_ && below(8) == 0) adopt_damaged(request);
      request.noise.clear(), request.network_nodes.clear();
      for (int depth = below(5); depth > 0; --depth) request.noise.push_back(&noise_[depth - 1]);
      int nodes = below(40) ? one_of({1, 2, 8, 24}) : 256;
      float min_reach = one_of({0.f, 0.001f, 0.05f, 2.f});
      if (below(2)) run_network(request, nodes, min_reach);
      DraftTree tree = drafter_.grow(request, nodes, min_reach);
      check(tree, request, nodes, min_reach);
      if (below(10)) verify(request, tree);
    }
  }

 private:
  int below(int limit) { return random_() % limit; }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  }

  // A model that mostly follows a rule, so that there is something to learn and to copy.
  int next_after(int token) { return below(6) ? (token % 23 * 7 + 3) % 23 % vocab_size_ : any_token(); }
  int any_token() { return below(4) ? below(vocab_size_) : vocab_size_ - 1; }

  Tokens text(int length) {
    Tokens tokens;
    while (std::ssize(tokens) < length) tokens.push_back(next_after(tokens.empty() ? 0 : tokens.back()));
    return tokens;
  }

  // Extreme ones are unsorted, repeat tokens and do not sum to 1.
  std::vector<Ranking> rankings_after(std::span<const int> tokens) {
    std::vector<Ranking> rankings;
    for (int token : tokens) {
      Ranking& ranking = rankings.emplace_back();
      for (int rank = 0; rank < kRanks; ++rank) {
        ranking.tokens[rank] = rank ? any_token() : next_after(token);
        ranking.probabilities[rank] =
            extreme_ ? one_of({0.f, std::numeric_limits<float>::denorm_min(), 1e-30f, 0.004f, 0.5f, 1.f})
                     : 0.7f / (1 << 2 * rank);
      }
    }
    return rankings;
  }

  RequestState start() {
    Tokens prompt = text(one_of({1, 2, 30, 200}));
    RequestState request(text(one_of({0, 1, 150})), extreme_ ? one_of({0, 1, 1 << 30}) : prompt.size(),
                         one_of({0.f, 1e-5f, 0.7f, 100.f}));
    drafter_.extend(request, prompt);
    int end = below(prompt.size() + 1);
    drafter_.observe_prompt(request, end, rankings_after(std::span(prompt).first(end).last(below(end + 1))));
    return request;
  }

  // Random bytes, most of them under keys that the next tree will look up.
  void adopt_damaged(const RequestState& request) {
    std::span<const int> tokens = request.ngrams.text();
    for (size_t order = 0; order <= std::min<size_t>(3, tokens.size()); ++order) {
      uint32_t key = order ? context_key(tokens.last(order)) : one_of<uint32_t>({0, ~0u, uint32_t(random_())});
      Slot slot{key, one_of<uint16_t>({0, 1, 999, UINT16_MAX}), uint16_t(random_()), {}};
      uint32_t repeated = uint32_t(any_token()) << Slot::kProbabilityBits | Slot::kCertain;
      for (uint32_t& entry : slot.entries) entry = one_of<uint32_t>({0, ~0u, repeated, repeated, uint32_t(random_())});
      drafter_.table.adopt(slot);
    }
  }

  void run_network(RequestState& request, int nodes, float min_reach) {
    std::vector<NetworkNode>& ranked = request.network_nodes;
    std::vector<float> prices(nodes - 1, min_reach);
    bool after_parent = below(2), by_level = below(2);
    for (int round = 0, rounds = below(5), last_start = 0; round < rounds; ++round) {
      int start = ranked.size(), width = below(7);
      Expansion expansion =
          drafter_.expand(request, nodes, min_reach, {prices, width, after_parent, by_level ? round : -1});
      EXPECT(expansion.promise >= -0.001f && expansion.promise <= width && std::ssize(ranked) - start <= width);
      for (int index = start; index < std::ssize(ranked); ++index) {
        int parent = ranked[index].parent;
        EXPECT(parent < (after_parent || by_level ? start : index) && (parent >= 0) == (index > 0));
        EXPECT(!by_level || !index || parent >= last_start);
        if (below(8)) ranked[index].ranking = rankings_after({&ranked[index].token, 1})[0];
      }
      last_start = start;
    }
  }

  void check(const DraftTree& tree, const RequestState& request, size_t nodes, float min_reach) {
    size_t size = tree.tokens.size();
    EXPECT(size >= 1 && size <= nodes);
    EXPECT(tree.parents.size() == size && tree.reach.size() == size && tree.sources.size() == size);
    EXPECT(tree.tokens[0] == request.ngrams.text().back() && tree.parents[0] == -1 && tree.reach[0] == 1);
    std::set<std::pair<int, int>> edges;
    std::vector<float> unspent = tree.reach;
    for (int node = 1; node < std::ssize(tree.tokens); ++node) {
      int parent = tree.parents[node];
      EXPECT(parent >= 0 && parent < node);
      EXPECT(tree.tokens[node] >= 0 && tree.tokens[node] < vocab_size_);
      EXPECT(edges.emplace(parent, tree.tokens[node]).second);
      EXPECT(tree.reach[node] >= min_reach && tree.reach[node] <= tree.reach[node - 1]);  // which NaN fails
      EXPECT((unspent[parent] -= tree.reach[node]) >= -1e-4f);                            // siblings exclude each other
      EXPECT(tree.sources[node] > kModel && tree.sources[node] <= kHeads);
    }
  }

  void verify(RequestState& request, const DraftTree& tree) {
    Tokens path{0}, expected(request.ngrams.text().begin(), request.ngrams.text().end());
    expected.push_back(next_after(tree.tokens[0]));
    for (int node = 1; node < std::ssize(tree.tokens); ++node) {
      if (tree.parents[node] != path.back() || tree.tokens[node] != expected.back()) continue;
      path.push_back(node), expected.push_back(next_after(tree.tokens[node]));
      ++accepted[tree.sources[node]];
    }
    drafter_.observe(request, tree, path, expected.back(), rankings_after(tree.tokens));
    EXPECT(std::ranges::equal(request.ngrams.text(), expected));
    EXPECT(std::isfinite(std::reduce(drafter_.calibrator.weights.begin(), drafter_.calibrator.weights.end())));
  }

  std::mt19937 random_;
  int vocab_size_;
  bool extreme_;
  Drafter drafter_;
  std::vector<int32_t> noise_;  // each depth's starts one further in
};

}  // namespace

int main() {
  // A few run until recent_mass is rescaled, after some 700 tokens.
  for (int seed = 0; seed < kSeeds; ++seed) Scenario(seed).run(seed < 3 ? 1200 : 60);
  const char* names[] = {"", "recycled", "copied", "predicted", "heads"};
  for (int source = kRecycled; source <= kHeads; ++source)
    if (accepted[source]) std::puts(names[source]);
}

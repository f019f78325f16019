#include "draft/drafter.h"

#include <algorithm>
#include <numeric>
#include <queue>

namespace forerun {
namespace {

constexpr int kLongestContext = 3;
constexpr int kTableWindow = 32;     // rankings that a row of the shared table averages
constexpr float kMassDecay = 0.98f;  // per token
constexpr float kBestChild = 0.7f;   // the share of a node's reach that a network can hope to give one of its children

struct Pruned {
  int nodes;
  float tokens, price;
};

// The start of the tree that the budget would keep.
Pruned pruned(const DraftTree& tree, std::span<const float> prices) {
  Pruned best{1, 1, 0}, sums = best;
  for (size_t node = 1; node < std::min(tree.reach.size(), prices.size() + 1); ++node) {
    sums = {sums.nodes + 1, sums.tokens + tree.reach[node], sums.price + prices[node - 1]};
    if (sums.tokens - sums.price > best.tokens - best.price) best = sums;
  }
  return best;
}

void add_mass(RequestState& request, const Ranking& ranking, float weight) {
  for (int rank = 0; rank < kRanks; ++rank)
    request.recent_mass[ranking.tokens[rank] % request.recent_mass.size()] +=
        weight * ranking.probabilities[rank] * request.mass_unit;
}

void decay_mass(RequestState& request) {
  request.mass_unit /= kMassDecay;
  if (request.mass_unit < 1e6f) return;
  for (float& mass : request.recent_mass) mass = mass > 1 ? mass / request.mass_unit : 0;
  request.mass_unit = 1;
}

}  // namespace

Drafter::Drafter(int vocab_size, size_t slots, unsigned uses)
    : table(slots, kTableWindow),
      vocab_size_(vocab_size),
      uses_(uses),
      evidence_(vocab_size),
      blend_(!(uses & ~kUseNoise)) {}

void Drafter::extend(RequestState& request, std::span<const int> tokens) {
  for (int token : tokens) append(request, token, {-1, 0});
  if (!tokens.empty() && request.ngrams.size() > request.answer_start + 1)
    request.runners_up.reset(), request.sibling.reset();
}

void Drafter::append(RequestState& request, int token, const Match& match) {
  // An answer is expected to start as its prediction does.
  constexpr int kPredictedRun = 16;
  if (request.ngrams.size() == request.answer_start && request.ngrams.predicted())
    request.cursor = {0, 0, kPredictedRun};
  request.cursor = request.ngrams.advanced(request.cursor, token, match);
  request.ngrams.append(token);
  request.network_nodes.clear();
}

std::span<const int> Drafter::suffix_at(const RequestState& request, const DraftTree& tree, int node, int length) {
  suffix_.clear();
  for (; node > 0 && std::ssize(suffix_) < length; node = tree.parents[node]) suffix_.push_back(tree.tokens[node]);
  std::span<const int> text = request.ngrams.text();
  suffix_.insert(suffix_.end(), text.rbegin(), text.rbegin() + std::min(text.size(), length - suffix_.size()));
  std::ranges::reverse(suffix_);
  return suffix_;
}

void Drafter::score_candidates(const RequestState& request, const DraftTree& tree, int node, const Cursor& cursor,
                               int depth, int network_node, int target) {
  evidence_.gather(table, request, {suffix_at(request, tree, node, NgramIndex::kLongestMatch), cursor, depth}, uses_);
  calibrator.score(evidence_.context, evidence_.candidates);
  if (target >= 0) calibrator.learn(evidence_.context, evidence_.candidates, target);
  if (network_node < 0 || request.network_nodes[network_node].ranking.probabilities[0] == 0) return;
  evidence_.add_network(request.network_nodes[network_node].ranking, request, depth, uses_);
  // Only heads get worse from level to level.
  blend_.score(evidence_.candidates, request.network == kHeads ? depth : 0, request.temperature);
  if (target >= 0) blend_.learn(evidence_.candidates, target);
}

DraftTree Drafter::grow(const RequestState& request, int nodes, float min_reach) {
  struct Node {
    float reach;
    int token, parent, depth, network_node;
    Cursor cursor;
    Source source;

    bool operator<(const Node& other) const { return reach < other.reach; }
  };
  const NgramIndex& ngrams = request.ngrams;
  std::priority_queue<Node> frontier;
  frontier.push({1, ngrams.text().back(), -1, 0, request.network_nodes.empty() ? -1 : 0, request.cursor, kModel});
  DraftTree tree;
  while (!frontier.empty()) {
    Node next = frontier.top();
    frontier.pop();
    int node = static_cast<int>(tree.tokens.size());
    tree.tokens.push_back(next.token);
    tree.parents.push_back(next.parent);
    tree.reach.push_back(next.reach);
    tree.sources.push_back(next.source);
    tree.confidence.push_back(0);
    if (node + 1 >= nodes) break;

    score_candidates(request, tree, node, next.cursor, next.depth, next.network_node);
    for (const Candidate& candidate : evidence_.candidates) {
      float reach = next.reach * candidate.probability;
      tree.confidence[node] = std::max(tree.confidence[node], candidate.probability);
      if (reach < min_reach) continue;
      Match match = evidence_.match_of(candidate.token);
      Cursor cursor = ngrams.advanced(next.cursor, candidate.token, match);
      bool copied = cursor.gap == 0 || match.length >= 2;
      int place = cursor.gap == 0 ? cursor.place - 1 : match.place;
      bool by_network = !(uses_ & ~kUseNoise) || candidate.network_probability > candidate.probability / 2;
      Source origin = by_network ? request.network : kRecycled;
      Source source = !copied ? origin : place < ngrams.predicted() ? kPredicted : kCopied;
      frontier.push({reach, candidate.token, node, next.depth + 1,
                     request.network_child(next.network_node, candidate.token), cursor, source});
    }
  }
  return tree;
}

float Drafter::rescored(const RequestState& request, const DraftTree& tree, int nodes) {
  struct Place {
    float reach;
    int depth, network_node;
    Cursor cursor;
  };
  std::vector<Place> places(nodes, {1, 0, 0, request.cursor});
  float total = 0;
  for (int node = 0; node < std::ssize(places); ++node) {
    auto [reach, depth, network_node, cursor] = places[node];
    total += reach;
    for (int child = node + 1, scored = 0; child < std::ssize(places); ++child) {
      if (tree.parents[child] != node) continue;
      if (!scored++) score_candidates(request, tree, node, cursor, depth, network_node);
      int token = tree.tokens[child];
      auto found = std::ranges::find(evidence_.candidates, token, &Candidate::token);
      places[child] = {found == evidence_.candidates.end() ? 0 : reach * found->probability, depth + 1,
                       request.network_child(network_node, token),
                       request.ngrams.advanced(cursor, token, evidence_.match_of(token))};
    }
  }
  return total;
}

Expansion Drafter::expand(RequestState& request, int nodes, float min_reach, const RoundRules& rules) {
  DraftTree tree = grow(request, nodes, min_reach);
  std::vector<NetworkNode>& ranked = request.network_nodes;
  Expansion expansion{0, 0};
  if (!ranked.empty()) {
    // A network mostly helps by showing that a draft was worse than it seemed, which the old estimate would hide.
    Pruned before = pruned(request.expanded, rules.prices), after = pruned(tree, rules.prices);
    expansion.gain = after.tokens - after.price - (rescored(request, request.expanded, before.nodes) - before.price);
  }
  std::vector<int> places, depths;  // [node]; a place is among the network_nodes
  int earlier = ranked.size(), room = rules.width;
  for (int node = 0; node < std::min<int>(tree.tokens.size(), nodes - 1); ++node) {
    int parent = node ? places[tree.parents[node]] : -1;
    places.push_back(node ? request.network_child(parent, tree.tokens[node]) : earlier ? 0 : -1);
    depths.push_back(node ? depths[tree.parents[node]] + 1 : 0);
    bool in_turn = !node || (parent >= 0 && (!rules.after_parent || parent < earlier));
    if (places[node] >= 0 || !in_turn || (rules.depth >= 0 && depths[node] != rules.depth) ||
        tree.reach[node] * kBestChild < rules.prices[node] || room-- <= 0)
      continue;
    places[node] = ranked.size();
    ranked.push_back({parent, tree.tokens[node], {}});
    expansion.promise += (tree.reach[node] - rules.prices[node]) * (1 - tree.confidence[node]);
  }
  request.expanded = std::move(tree);
  return expansion;
}

void Drafter::recycle(RequestState& request, std::span<const int> suffix, const Ranking& ranking) {
  if (suffix.size() >= 2) table.learn(skip_gram(suffix), ranking);
  for (int order = 1; order <= std::min<int>(kLongestContext, suffix.size()); ++order) {
    table.learn(suffix.last(order), ranking);
    if (order <= 2) request.recent.learn(suffix.last(order), ranking);
  }
}

void Drafter::observe(RequestState& request, const DraftTree& tree, std::span<const int> path, int last,
                      std::span<const Ranking> rankings) {
  // The calibrator learns first, from the evidence as it stood when the tree was grown.
  struct Step {
    int token;
    Match match;
  };
  std::vector<Step> steps;
  Cursor cursor = request.cursor;
  float accept_rate = request.copy_accept_rate;
  int network_node = request.network_nodes.empty() ? -1 : 0;
  for (int depth = 0; depth < std::ssize(path); ++depth) {
    int token = depth + 1 < std::ssize(path) ? tree.tokens[path[depth + 1]] : last;
    score_candidates(request, tree, path[depth], cursor, depth, network_node, token);
    network_node = request.network_child(network_node, token);
    if (evidence_.best_copy() >= 0) accept_rate += ((evidence_.best_copy() == token) - accept_rate) / 16;
    steps.push_back({token, evidence_.match_of(token)});
    cursor = request.ngrams.advanced(cursor, token, steps.back().match);
  }
  request.copy_accept_rate = accept_rate;

  // Accepted nodes come last, as the latest rankings weigh most.
  request.sibling.reset();
  for (int node = static_cast<int>(tree.tokens.size()) - 1; node > 0; --node) {
    if (std::ranges::binary_search(path, node)) continue;
    if (tree.parents[node] == path.back()) request.sibling = rankings[node];
    if (!(uses_ & kUseRejected)) continue;
    recycle(request, suffix_at(request, tree, node, kLongestContext), rankings[node]);
    add_mass(request, rankings[node], 0.5f);
  }
  for (int node : path) {
    recycle(request, suffix_at(request, tree, node, kLongestContext), rankings[node]);
    add_mass(request, rankings[node], 1);
    decay_mass(request);
  }
  request.runners_up = rankings[path.back()];
  for (auto [token, match] : steps) append(request, token, match);
}

void Drafter::observe_prompt(RequestState& request, int end, std::span<const Ranking> rankings) {
  int length = end - static_cast<int>(rankings.size());
  for (const Ranking& ranking : rankings) {
    recycle(request, request.ngrams.text().first(++length), ranking);
    add_mass(request, ranking, 1);
    decay_mass(request);
    request.runners_up = ranking;
  }
}

}  // namespace forerun

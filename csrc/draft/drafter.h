// The `auto` drafter: grows trees of draft tokens best-first, and learns from every verification.
#pragma once

#include "draft/blend.h"
#include "draft/evidence.h"

namespace forerun {

// Which nodes of a tree a network may run on next.
struct RoundRules {
  std::span<const float> prices;  // what each further node of the tree costs, in tokens
  int width;                      // the most new nodes
  bool after_parent;              // whether a node's parent must be from an earlier round
  int depth;                      // at which they must lie, or -1 for any
};

struct Expansion {
  float promise;  // the expected number of the new nodes that are reached, and whose likeliest child is then wrong
  float gain;     // in expected tokens, less the nodes' prices, over the tree of the round before
};

// Not thread-safe. Tokens and nodes that it is given must be valid; the bindings check them.
class Drafter {
 public:
  Drafter(int vocab_size, size_t slots, unsigned uses);

  int vocab_size() const { return vocab_size_; }

  // Adds tokens that were decided without the drafter.
  void extend(RequestState& request, std::span<const int> tokens);
  // The likeliest nodes after the request's last token, best first.
  DraftTree grow(const RequestState& request, int nodes, float min_reach);
  // Grows the request's `expanded` tree, and chooses where a network runs next: it appends those nodes to the
  // request's network_nodes, with empty rankings. The first is the root.
  Expansion expand(RequestState& request, int nodes, float min_reach, const RoundRules& rules);
  // Learns from a verified tree: the nodes of `path` were accepted, and the model then picked `last`.
  void observe(RequestState& request, const DraftTree& tree, std::span<const int> path, int last,
               std::span<const Ranking> rankings);
  // Learns the model's rankings at the prompt's positions just before `end`.
  void observe_prompt(RequestState& request, int end, std::span<const Ranking> rankings);

  Table table;
  Calibrator calibrator;

 private:
  // The request's last tokens, followed by the draft tokens on the way to `node`.
  std::span<const int> suffix_at(const RequestState& request, const DraftTree& tree, int node, int length);
  // Leaves the candidates for the token after `node` in evidence_. If `target` is given, trains on it.
  void score_candidates(const RequestState& request, const DraftTree& tree, int node, const Cursor& cursor, int depth,
                        int network_node, int target = -1);
  // The expected tokens of the tree's first nodes, by all that is known now.
  float rescored(const RequestState& request, const DraftTree& tree, int nodes);
  // Stores a ranking under each short context that `suffix` ends with.
  void recycle(RequestState& request, std::span<const int> suffix, const Ranking& ranking);
  void append(RequestState& request, int token, const Match& match);

  int vocab_size_;
  unsigned uses_;
  Evidence evidence_;
  Blend blend_;
  std::vector<int> suffix_;
};

}  // namespace forerun

// The `auto` drafter: grows trees best-first, and learns from every pass.
#pragma once

#include <climits>

#include "draft/blend.h"
#include "draft/evidence.h"

namespace forerun {

// The values of forerun.core.tree.Source.
enum Source { kModel, kRecycled, kCopied, kPredicted, kHeads };

struct DraftTree {
  std::vector<int> tokens, parents;
  std::vector<float> reach;
  std::vector<int> sources;
};

// Not thread-safe. Tokens and nodes that it is given must be valid; the bindings check them.
class Drafter {
 public:
  Drafter(int vocabulary, size_t slots, unsigned uses);

  int vocabulary() const { return vocabulary_; }

  // Adds tokens that were decided without the drafter.
  void extend(Story& story, std::span<const int> tokens);
  // The likeliest nodes after the story's last token, best first, down to `depth`.
  DraftTree grow(const Story& story, int nodes, float floor, int depth = INT_MAX);
  // Adds empty hints for the `width` likeliest children of the last level's, and returns the sum of their reach.
  float deepen(Story& story, int depth, int nodes, float floor, int width);
  // Learns from a checked tree, in which the story went down `path` and on to `last`.
  void observe(Story& story, const DraftTree& tree, std::span<const int> path, int last,
               std::span<const Ranking> rankings);
  // Learns what the model said after the story's tokens just before `end`.
  void observe_prompt(Story& story, int end, std::span<const Ranking> rankings);

  Table table;
  Calibrator calibrator;

 private:
  // The story's last tokens, followed by the guesses on the way to `node`.
  std::span<const int> ending_at(const Story& story, const DraftTree& tree, int node, int length);
  // Leaves the candidates for the token after `node` in evidence_. If `actual` is given, learns that it came.
  void weigh(const Story& story, const DraftTree& tree, int node, const Cursor& cursor, int depth, int hint,
             int actual = -1);
  void recycle(Story& story, std::span<const int> ending, const Ranking& ranking);
  void append(Story& story, int token, const Match& match);

  int vocabulary_;
  unsigned uses_;
  Evidence evidence_;
  Blend blend_;
  std::vector<int> ending_;
};

}  // namespace forerun

// The candidates for the next token, and what every source says about each.
#pragma once

#include <optional>

#include "draft/calibrator.h"
#include "draft/copies.h"
#include "draft/table.h"

namespace forerun {

// Bits that choose the sources, for ablations.
enum Use : unsigned {
  kUseOrder1 = 1,
  kUseLongerOrders = 2,
  kUseRecent = 4,
  kUseCopies = 8,
  kUseRunnersUp = 16,
  kUseSibling = 32,
  kUseNoise = 64,
  kUseRejected = 128,
  kUseSkip = 256,
};

// What trained heads expect after one node of the coming tree.
struct Hint {
  int parent, token;  // the node's: its parent's hint, and its token
  Ranking ranking;
};

// What the drafter knows about one request.
struct Story {
  Story(std::span<const int> prediction, int prompt_length, float temperature);

  Corpus corpus;
  int answer_start;  // in the corpus
  float temperature;
  Cursor cursor;
  float copy_trust = 0.5f;  // how often a copy has lately been right
  Table recent;
  std::array<float, 4096> heat{};              // by token, hashed: the probability it was lately given
  float heat_unit = 1;                         // grows, instead of all heat fading
  std::optional<Ranking> runners_up, sibling;  // for the token after the text's last
  std::vector<const float*> noise;             // the sampler's, by depth and token
  std::vector<Hint> hints;                     // level by level from the root's, until the text grows

  // The hint for the child of the node with hint `parent`. Both are -1 if there is none.
  int hint_after(int parent, int token) const;
};

// A place in a tree: the text's last tokens, followed by guesses.
struct Position {
  std::span<const int> ending;
  Cursor cursor;
  int depth;
};

class Evidence {
 public:
  explicit Evidence(int vocabulary) : vocabulary_(vocabulary), indexes_(vocabulary) {}

  void gather(const Table& table, const Story& story, const Position& position, unsigned uses);
  // Gives the candidates their hints, and adds those that only the heads suggest.
  void add_hints(const Ranking& ranking, const Story& story, int depth, unsigned uses);
  // The best match that `token` continues. Its length is 0 if there is none.
  Match match_of(int token) const;
  // The token that the best of all matches suggests, or -1.
  int best_copy() const { return best_copy_; }

  Features context;
  std::vector<Candidate> candidates;

 private:
  struct Copies {
    Match best{-1, 0};
    int count = 0;
    float weight = 0;
  };

  // Adds the candidate if it is new. Returns -1 for a token outside the vocabulary.
  int index_of(int token);
  void suggest(Row row, int token, float probability);
  void add_slot(Row row, const Slot* slot);
  void add_ranking(Row row, const Ranking& ranking, int skipped);
  void add_copies(const Story& story, const Position& position);

  int vocabulary_;
  std::vector<uint16_t> indexes_;  // [token] -> its place among the candidates, if that place holds it
  std::vector<Copies> copies_;     // [candidate]
  std::vector<Match> matches_;
  int best_copy_ = -1;
};

}  // namespace forerun

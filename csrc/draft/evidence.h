// The candidates for the next token, and what every source says about each.
#pragma once

#include <optional>

#include "draft/calibrator.h"
#include "draft/prompt_lookup.h"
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

// The values of forerun.core.tree.Source.
enum Source { kModel, kRecycled, kCopied, kPredicted, kHeads, kForced, kDraftModel };

// A node of the coming tree that a network has run on, and the network's top tokens after it.
struct NetworkNode {
  int parent, token;  // `parent` is an index into network_nodes
  Ranking ranking;
};

struct DraftTree {
  std::vector<int> tokens, parents;
  std::vector<float> reach;  // the probability that a node is accepted, with all its ancestors
  std::vector<int> sources;
  std::vector<float> confidence;  // the probability of the likeliest token after each node; 0 if it was not scored
};

// The drafter's state for one request.
struct RequestState {
  RequestState(std::span<const int> prediction, int prompt_length, float temperature,
               std::span<const int> respellings = {});

  NgramIndex ngrams;
  int answer_start;  // a place in `ngrams`
  float temperature;
  Cursor cursor;
  float copy_accept_rate = 0.5f;               // a moving average, for the best match's token
  Table recent;                                // like the shared table, but of this request's last few rankings
  std::array<float, 4096> recent_mass{};       // [token, hashed]: a decaying sum of its probabilities
  float mass_unit = 1;                         // grows at each token, which decays all masses at once
  std::optional<Ranking> runners_up, sibling;  // the rows kRunnersUp and kSibling
  std::vector<const int32_t*> noise;           // the sampler's draws, by depth and token
  std::vector<NetworkNode> network_nodes;      // round by round from the root; dropped when the text grows
  Source network = kHeads;                     // what ranked them
  DraftTree expanded;                          // as the last call of `expand` grew it

  // The index in network_nodes of `parent`'s child with this token. -1 if there is none, or if `parent` is -1.
  int network_child(int parent, int token) const;
};

// A place in a tree: the text's last tokens, followed by draft tokens.
struct Position {
  std::span<const int> suffix;
  Cursor cursor;
  int depth;
};

class Evidence {
 public:
  explicit Evidence(int vocab_size) : vocab_size_(vocab_size), indexes_(vocab_size) {}

  void gather(const Table& table, const RequestState& request, const Position& position, unsigned uses);
  // Sets the candidates' network_probability, and adds those that only the network suggests.
  void add_network(const Ranking& ranking, const RequestState& request, int depth, unsigned uses);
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
  void add_copies(const RequestState& request, const Position& position);

  int vocab_size_;
  std::vector<uint16_t> indexes_;  // [token] -> its place among the candidates, if that place holds it
  std::vector<Copies> copies_;     // [candidate]
  std::vector<Match> matches_;
  int best_copy_ = -1;
};

}  // namespace forerun

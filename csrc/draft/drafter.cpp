#include "draft/drafter.h"

#include <algorithm>
#include <queue>

namespace forerun {
namespace {

constexpr int kLongestContext = 3;
constexpr int kMemory = 32;           // rankings that a lasting row averages
constexpr float kHeatFading = 0.98f;  // per token

void warm_up(Story& story, const Ranking& ranking, float weight) {
  for (int rank = 0; rank < kRanks; ++rank)
    story.heat[ranking.tokens[rank] % story.heat.size()] += weight * ranking.probabilities[rank] * story.heat_unit;
}

void cool_down(Story& story) {
  story.heat_unit /= kHeatFading;
  if (story.heat_unit < 1e6f) return;
  for (float& heat : story.heat) heat = heat > 1 ? heat / story.heat_unit : 0;
  story.heat_unit = 1;
}

}  // namespace

Drafter::Drafter(int vocabulary, size_t slots, unsigned uses)
    : table(slots, kMemory),
      vocabulary_(vocabulary),
      uses_(uses),
      evidence_(vocabulary),
      blend_((uses & ~kUseNoise) == 0) {}

void Drafter::extend(Story& story, std::span<const int> tokens) {
  for (int token : tokens) append(story, token, {-1, 0});
  if (!tokens.empty() && story.corpus.size() > story.answer_start + 1) story.runners_up.reset(), story.sibling.reset();
}

void Drafter::append(Story& story, int token, const Match& match) {
  // An answer is expected to start as its prediction does.
  constexpr int kPredictedRun = 16;
  if (story.corpus.size() == story.answer_start && story.corpus.text_start() > 1) story.cursor = {0, 0, kPredictedRun};
  story.cursor = story.corpus.advanced(story.cursor, token, match);
  story.corpus.append(token);
  story.hints.clear();
}

std::span<const int> Drafter::ending_at(const Story& story, const DraftTree& tree, int node, int length) {
  ending_.clear();
  for (; node > 0 && std::ssize(ending_) < length; node = tree.parents[node]) ending_.push_back(tree.tokens[node]);
  std::span<const int> text = story.corpus.text();
  ending_.insert(ending_.end(), text.rbegin(), text.rbegin() + std::min(text.size(), length - ending_.size()));
  std::ranges::reverse(ending_);
  return ending_;
}

void Drafter::weigh(const Story& story, const DraftTree& tree, int node, const Cursor& cursor, int depth, int hint,
                    int actual) {
  evidence_.gather(table, story, {ending_at(story, tree, node, Corpus::kLongestMatch), cursor, depth}, uses_);
  calibrator.score(evidence_.context, evidence_.candidates);
  if (actual >= 0) calibrator.learn(evidence_.context, evidence_.candidates, actual);
  if (hint < 0 || story.hints[hint].ranking.probabilities[0] == 0) return;
  evidence_.add_hints(story.hints[hint].ranking, story, depth, uses_);
  blend_.score(evidence_.candidates, depth, story.temperature);
  if (actual >= 0) blend_.learn(evidence_.candidates, actual);
}

DraftTree Drafter::grow(const Story& story, int nodes, float floor, int depth) {
  struct Guess {
    float reach;
    int token, parent, depth, hint;
    Cursor cursor;
    Source source;

    bool operator<(const Guess& other) const { return reach < other.reach; }
  };
  const Corpus& corpus = story.corpus;
  std::priority_queue<Guess> frontier;
  frontier.push({1, corpus.text().back(), -1, 0, story.hints.empty() ? -1 : 0, story.cursor, kModel});
  DraftTree tree;
  while (!frontier.empty()) {
    Guess guess = frontier.top();
    frontier.pop();
    int node = static_cast<int>(tree.tokens.size());
    tree.tokens.push_back(guess.token);
    tree.parents.push_back(guess.parent);
    tree.reach.push_back(guess.reach);
    tree.sources.push_back(guess.source);
    if (node + 1 >= nodes) break;
    if (guess.depth >= depth) continue;

    weigh(story, tree, node, guess.cursor, guess.depth, guess.hint);
    for (const Candidate& candidate : evidence_.candidates) {
      float reach = guess.reach * candidate.probability;
      if (reach < floor) continue;
      Match match = evidence_.match_of(candidate.token);
      Cursor cursor = corpus.advanced(guess.cursor, candidate.token, match);
      bool copied = cursor.gap == 0 || match.length >= 2;
      int place = cursor.gap == 0 ? cursor.place - 1 : match.place;
      Source guessed = candidate.hint > candidate.probability / 2 ? kHeads : kRecycled;
      Source source = !copied ? guessed : place < corpus.text_start() ? kPredicted : kCopied;
      frontier.push({reach, candidate.token, node, guess.depth + 1, story.hint_after(guess.hint, candidate.token),
                     cursor, source});
    }
  }
  return tree;
}

float Drafter::deepen(Story& story, int depth, int nodes, float floor, int width) {
  DraftTree tree = grow(story, nodes, floor, depth);
  std::vector<int> hints{0}, depths{0};
  float reach = 0;
  for (int node = 1; node < std::ssize(tree.tokens); ++node) {
    int parent = hints[tree.parents[node]];
    depths.push_back(depths[tree.parents[node]] + 1);
    hints.push_back(story.hint_after(parent, tree.tokens[node]));
    if (parent < 0 || depths[node] < depth || width-- <= 0) continue;
    story.hints.push_back({parent, tree.tokens[node], {}});
    reach += tree.reach[node];
  }
  return reach;
}

void Drafter::recycle(Story& story, std::span<const int> ending, const Ranking& ranking) {
  if (ending.size() >= 2) table.learn(skipping(ending), ranking);
  for (int order = 1; order <= std::min<int>(kLongestContext, ending.size()); ++order) {
    table.learn(ending.last(order), ranking);
    if (order <= 2) story.recent.learn(ending.last(order), ranking);
  }
}

void Drafter::observe(Story& story, const DraftTree& tree, std::span<const int> path, int last,
                      std::span<const Ranking> rankings) {
  // The calibrator learns first, from the evidence as it stood when the tree was grown.
  struct Step {
    int token;
    Match match;
  };
  std::vector<Step> steps;
  Cursor cursor = story.cursor;
  float trust = story.copy_trust;
  int hint = story.hints.empty() ? -1 : 0;
  for (int depth = 0; depth < std::ssize(path); ++depth) {
    int token = depth + 1 < std::ssize(path) ? tree.tokens[path[depth + 1]] : last;
    weigh(story, tree, path[depth], cursor, depth, hint, token);
    hint = story.hint_after(hint, token);
    if (evidence_.best_copy() >= 0) trust += ((evidence_.best_copy() == token) - trust) / 16;
    steps.push_back({token, evidence_.match_of(token)});
    cursor = story.corpus.advanced(cursor, token, steps.back().match);
  }
  story.copy_trust = trust;

  // Accepted nodes come last, as the latest rankings weigh most.
  story.sibling.reset();
  for (int node = static_cast<int>(tree.tokens.size()) - 1; node > 0; --node) {
    if (std::ranges::binary_search(path, node)) continue;
    if (tree.parents[node] == path.back()) story.sibling = rankings[node];
    if (!(uses_ & kUseRejected)) continue;
    recycle(story, ending_at(story, tree, node, kLongestContext), rankings[node]);
    warm_up(story, rankings[node], 0.5f);
  }
  for (int node : path) {
    recycle(story, ending_at(story, tree, node, kLongestContext), rankings[node]);
    warm_up(story, rankings[node], 1);
    cool_down(story);
  }
  story.runners_up = rankings[path.back()];
  for (auto [token, match] : steps) append(story, token, match);
}

void Drafter::observe_prompt(Story& story, int end, std::span<const Ranking> rankings) {
  int length = end - static_cast<int>(rankings.size());
  for (const Ranking& ranking : rankings) {
    recycle(story, story.corpus.text().first(++length), ranking);
    warm_up(story, ranking, 1);
    cool_down(story);
    story.runners_up = ranking;
  }
}

}  // namespace forerun

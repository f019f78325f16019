#include "draft/evidence.h"

#include <algorithm>

namespace forerun {
namespace {

constexpr int kRecentSlots = 8192;
constexpr int kRecentMemory = 2;
constexpr int kJustSeenTokens = 8;
constexpr float kFaintest = 0.004f;  // a row's entries below this are not worth scoring

const float* noise_at(const Story& story, int depth, unsigned uses) {
  return uses & kUseNoise && depth < std::ssize(story.noise) ? story.noise[depth] : nullptr;
}

}  // namespace

Story::Story(std::span<const int> prediction, int prompt_length, float temperature)
    : corpus(prediction),
      answer_start(corpus.text_start() + prompt_length),
      temperature(temperature),
      recent(kRecentSlots, kRecentMemory) {}

int Story::hint_after(int parent, int token) const {
  for (int index = parent + 1; parent >= 0 && index < std::ssize(hints); ++index)
    if (hints[index].parent == parent && hints[index].token == token) return index;
  return -1;
}

void Evidence::gather(const Table& table, const Story& story, const Position& position, unsigned uses) {
  context.count = 0;
  candidates.clear();
  copies_.clear();
  best_copy_ = -1;
  std::span<const int> ending = position.ending;
  int orders = std::min<int>(uses & kUseLongerOrders ? 3 : uses & kUseOrder1 ? 1 : 0, ending.size());
  for (int order = 1; order <= orders; ++order) table.prefetch(ending.last(order));

  if (uses & kUseCopies) add_copies(story, position);
  if (uses & kUseRecent)
    for (int order = 1; order <= std::min<int>(2, ending.size()); ++order)
      add_slot(Row(kRecent1 + order - 1), story.recent.find(ending.last(order)));
  if (position.depth == 0 && story.runners_up && uses & kUseRunnersUp)
    add_ranking(kRunnersUp, *story.runners_up, ending.back());
  if (position.depth == 0 && story.sibling && uses & kUseSibling) add_ranking(kSibling, *story.sibling, -1);
  for (int order = 1; order <= orders; ++order) add_slot(Row(kOrder1 + order - 1), table.find(ending.last(order)));
  if (uses & kUseSkip && ending.size() >= 2) add_slot(kSkip, table.find(skipping(ending)));

  const float* noise = noise_at(story, position.depth, uses);
  float temperature = std::min(story.temperature, 2.f);
  std::span<const int> just_seen = ending.last(std::min<size_t>(kJustSeenTokens, ending.size()));
  for (Candidate& candidate : candidates) {
    Features& features = candidate.features;
    if (uses & kUseCopies) {
      features.add(kOccurrences, rough_log(1 + story.corpus.occurrences(candidate.token)) / 3);
      features.add(kJustSeen, std::ranges::count(just_seen, candidate.token) > 0);
    }
    if (uses & kUseRecent)
      features.add(kHeat, rough_log(1 + 30 * story.heat[candidate.token % story.heat.size()] / story.heat_unit) / 4);
    if (noise) features.add(kNoise, temperature * noise[candidate.token] / 2);
  }
  context.add(kBias, 1);
  context.add(kTemperature, temperature);
  context.add(kNoiseKnown, noise ? temperature : 0);
  context.add(kAnswerStart, 4.f / (4 + std::max(0, story.corpus.size() - story.answer_start) + position.depth));
}

void Evidence::add_hints(const Ranking& ranking, const Story& story, int depth, unsigned uses) {
  // The sampler picks the largest probability * exp(temperature * noise), so the heads' are shifted alike.
  const float* noise = noise_at(story, depth, uses);
  float temperature = std::min(story.temperature, 2.f), unlisted = 1, total = 0;
  std::array<float, kRanks> hints = ranking.probabilities;
  for (int rank = 0; rank < kRanks; ++rank) {
    unlisted -= hints[rank];
    if (noise) hints[rank] *= std::exp(temperature * noise[ranking.tokens[rank]]);
    total += hints[rank];
  }
  total += std::max(unlisted, 1e-4f) * (noise ? std::exp(temperature) : 1);
  for (int rank = 0; rank < kRanks; ++rank)
    if (int index = hints[rank] > 0 ? index_of(ranking.tokens[rank]) : -1; index >= 0)
      candidates[index].hint = hints[rank] / total;
}

Match Evidence::match_of(int token) const {
  size_t index = indexes_[token];
  return index < candidates.size() && candidates[index].token == token ? copies_[index].best : Copies{}.best;
}

int Evidence::index_of(int token) {
  if (token < 0 || token >= vocabulary_) return -1;
  uint16_t& index = indexes_[token];
  if (index >= candidates.size() || candidates[index].token != token) {
    index = candidates.size();
    candidates.emplace_back(token);
    copies_.emplace_back();
  }
  return index;
}

void Evidence::suggest(Row row, int token, float probability) {
  int index = probability >= kFaintest ? index_of(token) : -1;
  if (index < 0) return;
  Features& features = candidates[index].features;
  if (features.count && features.end()[-1].feature == kRowLogProbability + row) return;  // a damaged row repeats it
  features.add(kRowProbability + row, 2 * probability);
  features.add(kRowLogProbability + row, 1 + rough_log(probability) / 10);
}

void Evidence::add_slot(Row row, const Slot* slot) {
  if (!slot) return;
  context.add(kRowCount + row, rough_log(1 + slot->count) / 4);
  context.add(kRowPeak + row, Slot::probability(slot->entries[0]));
  for (uint32_t entry : slot->entries) suggest(row, Slot::token(entry), Slot::probability(entry));
}

void Evidence::add_ranking(Row row, const Ranking& ranking, int skipped) {
  context.add(kRowCount + row, 0.5f);
  context.add(kRowPeak + row, ranking.probabilities[0]);
  for (int rank = 0; rank < Slot::kEntries; ++rank)
    if (ranking.tokens[rank] != skipped) suggest(row, ranking.tokens[rank], ranking.probabilities[rank]);
}

void Evidence::add_copies(const Story& story, const Position& position) {
  const Corpus& corpus = story.corpus;
  const Cursor& cursor = position.cursor;
  corpus.match(position.ending, cursor, matches_);
  Match best{-1, 0};
  for (const Match& match : matches_)
    if (Corpus::better(match, best, cursor)) best = match;
  best_copy_ = corpus.at(best.place);

  float total = 0;
  for (const Match& match : matches_) {
    float weight = match.length * match.length;
    total += weight;
    int index = match.length * 8 > best.length || match.place == cursor.place ? index_of(corpus.at(match.place)) : -1;
    if (index < 0) continue;
    Copies& copies = copies_[index];
    if (Corpus::better(match, copies.best, cursor)) copies.best = match;
    ++copies.count;
    copies.weight += weight;
  }
  for (size_t index = 0; index < copies_.size(); ++index) {
    auto [match, count, weight] = copies_[index];
    Features& features = candidates[index].features;
    features.add(kMatchLength, rough_log(1 + match.length) / 2);
    features.add(kLongMatch, match.length * (2.f / Corpus::kLongestMatch));
    features.add(kBestMatch, match.length == best.length);
    features.add(kMatchShare, weight / total);
    features.add(kMatchCount, rough_log(count) / 2);
    features.add(kMatchDistance, rough_log(corpus.size() + position.depth - match.place) / 8);
    features.add(kMatchInAnswer, match.place >= story.answer_start);
    int ahead = cursor.place >= 0 ? match.place - cursor.place : -1;
    features.add(kMatchAtCursor, ahead == 0 && cursor.gap == 0);
    features.add(kMatchNearCursor, ahead >= 0 ? 8.f / (8 + ahead) : 0);
  }

  // After a difference, the copy may go on where it stopped, or as far on as the difference was long.
  auto resume = [&](Feature feature, int place) {
    if (int index = index_of(corpus.at(place)); index >= 0)
      candidates[index].features.add(feature, 2.f / (1 + cursor.gap));
  };
  if (cursor.place >= 0 && cursor.gap > 0) {
    resume(kAfterInsertion, cursor.place);
    resume(kAfterSubstitution, cursor.place + cursor.gap);
  }
  context.add(kBestLength, rough_log(1 + best.length) / 2);
  context.add(kMatches, rough_log(1 + matches_.size()) / 3);
  context.add(kCursorRun, rough_log(1 + cursor.run) / 4);
  context.add(kCursorFresh, cursor.place >= 0 ? 1.f / (1 + cursor.gap) : 0);
  context.add(kCopyTrust, 2 * story.copy_trust - 1);
}

}  // namespace forerun

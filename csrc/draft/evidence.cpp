#include "draft/evidence.h"

#include <algorithm>

namespace forerun {
namespace {

constexpr int kRecentSlots = 8192;
constexpr int kRecentWindow = 2;
constexpr int kJustSeenTokens = 8;
constexpr float kMinProbability = 0.004f;  // a row's entries below this are not worth scoring

const int32_t* noise_at(const RequestState& request, int depth, unsigned uses) {
  return uses & kUseNoise && depth < std::ssize(request.noise) ? request.noise[depth] : nullptr;
}

// As gumbel_noise in core/sampling.py.
float gumbel(int32_t draw) { return -std::log(-std::log(((draw & 0xFFFFFF) | 1) * 0x1p-24f)); }

}  // namespace

RequestState::RequestState(std::span<const int> prediction, int prompt_length, float temperature,
                           std::span<const int> respellings)
    : ngrams(prediction, respellings),
      answer_start(ngrams.text_start() + prompt_length),
      temperature(temperature),
      recent(kRecentSlots, kRecentWindow) {}

int RequestState::network_child(int parent, int token) const {
  for (int index = parent + 1; parent >= 0 && index < std::ssize(network_nodes); ++index)
    if (network_nodes[index].parent == parent && network_nodes[index].token == token) return index;
  return -1;
}

void Evidence::gather(const Table& table, const RequestState& request, const Position& position, unsigned uses) {
  context.count = 0;
  candidates.clear();
  copies_.clear();
  best_copy_ = -1;
  std::span<const int> suffix = position.suffix;
  int orders = std::min<int>(uses & kUseLongerOrders ? 3 : uses & kUseOrder1 ? 1 : 0, suffix.size());
  for (int order = 1; order <= orders; ++order) table.prefetch(suffix.last(order));

  if (uses & kUseCopies) add_copies(request, position);
  if (uses & kUseRecent)
    for (int order = 1; order <= std::min<int>(2, suffix.size()); ++order)
      add_slot(Row(kRecent1 + order - 1), request.recent.find(suffix.last(order)));
  if (position.depth == 0 && request.runners_up && uses & kUseRunnersUp)
    add_ranking(kRunnersUp, *request.runners_up, suffix.back());
  if (position.depth == 0 && request.sibling && uses & kUseSibling) add_ranking(kSibling, *request.sibling, -1);
  for (int order = 1; order <= orders; ++order) add_slot(Row(kOrder1 + order - 1), table.find(suffix.last(order)));
  if (uses & kUseSkip && suffix.size() >= 2) add_slot(kSkip, table.find(skip_gram(suffix)));

  const int32_t* noise = noise_at(request, position.depth, uses);
  float temperature = std::min(request.temperature, 2.f);
  std::span<const int> just_seen = suffix.last(std::min<size_t>(kJustSeenTokens, suffix.size()));
  for (Candidate& candidate : candidates) {
    Features& features = candidate.features;
    if (uses & kUseCopies) {
      features.add(kOccurrences, rough_log(1 + request.ngrams.occurrences(candidate.token)) / 3);
      features.add(kJustSeen, std::ranges::count(just_seen, candidate.token) > 0);
    }
    if (uses & kUseRecent)
      features.add(kRecentMass, rough_log(1 + 30 * request.recent_mass[candidate.token % request.recent_mass.size()] /
                                                  request.mass_unit) /
                                    4);
    if (noise) features.add(kNoise, temperature * gumbel(noise[candidate.token]) / 2);
  }
  context.add(kBias, 1);
  context.add(kTemperature, temperature);
  context.add(kNoiseKnown, noise ? temperature : 0);
  context.add(kAnswerStart, 4.f / (4 + std::max(0, request.ngrams.size() - request.answer_start) + position.depth));
}

void Evidence::add_network(const Ranking& ranking, const RequestState& request, int depth, unsigned uses) {
  // The sampler picks the largest probability * exp(temperature * noise), so the network's are shifted alike.
  const int32_t* noise = noise_at(request, depth, uses);
  float temperature = std::min(request.temperature, 2.f), unlisted = 1, total = 0;
  std::array<float, kRanks> shares = ranking.probabilities;
  for (int rank = 0; rank < kRanks; ++rank) {
    unlisted -= shares[rank];
    if (noise) shares[rank] *= std::exp(temperature * gumbel(noise[ranking.tokens[rank]]));
    total += shares[rank];
  }
  total += std::max(unlisted, 1e-4f) * (noise ? std::exp(temperature) : 1);
  for (int rank = 0; rank < kRanks; ++rank)
    if (int index = shares[rank] > 0 ? index_of(ranking.tokens[rank]) : -1; index >= 0)
      candidates[index].network_probability = shares[rank] / total;
}

Match Evidence::match_of(int token) const {
  size_t index = indexes_[token];
  return index < candidates.size() && candidates[index].token == token ? copies_[index].best : Copies{}.best;
}

int Evidence::index_of(int token) {
  if (token < 0 || token >= vocab_size_) return -1;
  uint16_t& index = indexes_[token];
  if (index >= candidates.size() || candidates[index].token != token) {
    index = candidates.size();
    candidates.emplace_back(token);
    copies_.emplace_back();
  }
  return index;
}

void Evidence::suggest(Row row, int token, float probability) {
  int index = probability >= kMinProbability ? index_of(token) : -1;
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

void Evidence::add_copies(const RequestState& request, const Position& position) {
  const NgramIndex& ngrams = request.ngrams;
  const Cursor& cursor = position.cursor;
  ngrams.match(position.suffix, cursor, matches_);
  Match best{-1, 0};
  for (const Match& match : matches_)
    if (NgramIndex::better(match, best, cursor)) best = match;
  best_copy_ = ngrams.at(best.place);

  float total = 0;
  for (const Match& match : matches_) {
    float weight = match.length * match.length;
    total += weight;
    int index = match.length * 8 > best.length || match.place == cursor.place ? index_of(ngrams.at(match.place)) : -1;
    if (index < 0) continue;
    Copies& copies = copies_[index];
    if (NgramIndex::better(match, copies.best, cursor)) copies.best = match;
    ++copies.count;
    copies.weight += weight;
  }
  for (size_t index = 0; index < copies_.size(); ++index) {
    auto [match, count, weight] = copies_[index];
    Features& features = candidates[index].features;
    features.add(kMatchLength, rough_log(1 + match.length) / 2);
    features.add(kLongMatch, match.length * (2.f / NgramIndex::kLongestMatch));
    features.add(kBestMatch, match.length == best.length);
    features.add(kMatchShare, weight / total);
    features.add(kMatchCount, rough_log(count) / 2);
    features.add(kMatchDistance, rough_log(ngrams.size() + position.depth - match.place) / 8);
    features.add(kMatchInAnswer, match.place >= request.answer_start);
    int ahead = cursor.place >= 0 ? match.place - cursor.place : -1;
    features.add(kMatchAtCursor, ahead == 0 && cursor.gap == 0);
    features.add(kMatchNearCursor, ahead >= 0 ? 8.f / (8 + ahead) : 0);
  }

  // After an edit, the copy resumes where it stopped (an insertion) or `gap` tokens later (a substitution).
  auto resume = [&](Feature feature, int place) {
    if (int index = index_of(ngrams.at(place)); index >= 0)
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
  context.add(kCopyAcceptRate, 2 * request.copy_accept_rate - 1);
}

}  // namespace forerun

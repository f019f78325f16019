#include "draft/prompt_lookup.h"

#include <algorithm>
#include <utility>

#include "draft/table.h"

namespace forerun {
namespace {

constexpr int kMatchesPerKey = 24;
constexpr int kLookAhead = 24;  // tokens past the cursor that count as near it

unsigned ahead_of(const Cursor& cursor, int place) { return place - cursor.place; }  // huge if behind

}  // namespace

NgramIndex::NgramIndex(std::span<const int> prediction, std::span<const int> respellings)
    : predicted_(prediction.size()) {
  for (int token : prediction) append(token);
  append(-1);
  for (int token : respellings) append(token);
  if (!respellings.empty()) append(-1);
  text_start_ = size();
}

void NgramIndex::append(int token) {
  auto& earlier = earlier_.emplace_back();
  for (size_t key = 0; key < kKeyLengths.size(); ++key)
    if (token >= 0 && size() >= kKeyLengths[key])
      earlier[key] = std::exchange(latest_[context_key(std::span(tokens_).last(kKeyLengths[key]))], size());
  tokens_.push_back(token);
  ++occurrences_[token];
}

int NgramIndex::occurrences(int token) const {
  auto found = occurrences_.find(token);
  return found == occurrences_.end() ? 0 : found->second;
}

int NgramIndex::match_length(std::span<const int> suffix, int place) const {
  int length = 0, most = std::min<int>({kLongestMatch, place, static_cast<int>(suffix.size())});
  while (length < most && tokens_[place - 1 - length] == suffix[suffix.size() - 1 - length]) ++length;
  return length;
}

void NgramIndex::match(std::span<const int> suffix, const Cursor& cursor, std::vector<Match>& matches) const {
  matches.clear();
  auto near = [&](int place) { return cursor.place >= 0 && ahead_of(cursor, place) < kLookAhead; };
  int covered = kLongestMatch + 1;  // a longer key has found the matches of this length and more
  for (size_t key = 0; key < kKeyLengths.size(); ++key) {
    int needed = kKeyLengths[key];
    auto latest = std::ssize(suffix) >= needed ? latest_.find(context_key(suffix.last(needed))) : latest_.end();
    int place = latest == latest_.end() ? 0 : latest->second;
    for (int tries = 0; place > 0 && tries < kMatchesPerKey; ++tries, place = earlier_[place][key])
      if (int length = match_length(suffix, place); length >= needed && length < covered && !near(place))
        matches.push_back({place, length});
    covered = needed;
  }
  // In a repetitive text the latest matches may not reach back to the cursor.
  for (int place = cursor.place; near(place) && place < size(); ++place)
    if (int length = match_length(suffix, place); length > 0 && tokens_[place] >= 0) matches.push_back({place, length});
}

bool NgramIndex::better(const Match& a, const Match& b, const Cursor& cursor) {
  return a.length != b.length ? a.length > b.length : ahead_of(cursor, a.place) < ahead_of(cursor, b.place);
}

Cursor NgramIndex::advanced(const Cursor& cursor, int token, const Match& match) const {
  if (cursor.gap == 0 && at(cursor.place) == token && match.length <= cursor.run + 2)
    return {cursor.place + 1, 0, cursor.run + 1};
  // A short match is weak evidence against a long run that has only just broken off.
  bool near = cursor.place >= 0 && ahead_of(cursor, match.place) < kLookAhead;
  if (match.length >= (near ? 1 : cursor.run > cursor.gap ? 4 : 2)) return {match.place + 1, 0, match.length + 1};
  return {cursor.place, cursor.gap + 1, cursor.run};
}

}  // namespace forerun

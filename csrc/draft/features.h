// The calibrator's inputs. Stored calibrators depend on this list: a change is a new format.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace forerun {

// Within 0.09 of log2, which is close enough for a feature and several times faster.
inline float rough_log(float value) { return std::bit_cast<int32_t>(value) * 0x1p-23f - 127; }

// The rows of probabilities that suggest tokens.
enum Row {
  kOrder1,  // the shared table, by the length of the context
  kOrder2,
  kOrder3,
  kSkip,     // and by the last token but one
  kRecent1,  // the request's own table
  kRecent2,
  kRunnersUp,  // the top tokens at the position before, less the one that was picked
  kSibling,    // the top tokens after a rejected draft token in the last token's position
  kRows,
};

enum Feature {
  // Of a candidate, for each Row:
  kRowProbability = 0,
  kRowLogProbability = kRowProbability + kRows,
  // Of the context, for each Row:
  kRowCount = kRowLogProbability + kRows,
  kRowPeak = kRowCount + kRows,
  // Of a candidate:
  kMatchLength = kRowPeak + kRows,
  kLongMatch,
  kBestMatch,
  kMatchShare,
  kMatchCount,
  kMatchDistance,
  kMatchInAnswer,
  kMatchAtCursor,
  kMatchNearCursor,
  kAfterSubstitution,
  kAfterInsertion,
  kOccurrences,
  kJustSeen,
  kRecentMass,
  kNoise,
  // Of the context:
  kBias,
  kBestLength,
  kMatches,
  kCursorRun,
  kCursorFresh,
  kCopyAcceptRate,
  kTemperature,
  kNoiseKnown,
  kAnswerStart,
  kFeatures,
};

constexpr int operator+(Feature first, Row row) { return int{first} + int{row}; }

// Sparse, as most features are 0 for most candidates.
struct Features {
  struct Value {
    int feature;
    float value;
  };

  void add(int feature, float value) {
    if (value != 0) values[count++] = {feature, value};
  }
  const Value* begin() const { return values.data(); }
  const Value* end() const { return values.data() + count; }

  int count = 0;
  std::array<Value, 2 * kRows + std::max(kBias - kMatchLength, kFeatures - kBias)> values;
};

}  // namespace forerun

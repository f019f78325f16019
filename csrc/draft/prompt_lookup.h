// Prompt lookup (n-gram speculation): finds earlier occurrences of the text's suffix, to copy what followed them.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace forerun {

// Where the answer last copied from. When it edits a text, the copy can resume here after each change.
// A `place` is an index into the NgramIndex.
struct Cursor {
  int place = -1;  // of the token that would have come next; -1 before any copy
  int gap = 0;     // tokens since then
  int run = 0;     // tokens copied in a row before the gap
};

struct Match {
  int place;   // of the token that followed
  int length;  // of the suffix that matched
};

// Indexes the caller's prediction (the expected output), other spellings of the prompt's texts, and then the prompt
// and the answer, with separators between them.
class NgramIndex {
 public:
  static constexpr int kLongestMatch = 48;

  NgramIndex(std::span<const int> prediction, std::span<const int> respellings);

  void append(int token);
  int size() const { return static_cast<int>(tokens_.size()); }
  int predicted() const { return predicted_; }
  int text_start() const { return text_start_; }
  std::span<const int> text() const { return std::span(tokens_).subspan(text_start_); }
  // -1 outside the index, and at the separator.
  int at(int place) const { return place >= 0 && place < size() ? tokens_[place] : -1; }
  int occurrences(int token) const;

  // A bounded number of the latest matches, and the cursor's. `suffix` holds the last tokens.
  void match(std::span<const int> suffix, const Cursor& cursor, std::vector<Match>& matches) const;
  // Longer matches are better, and among equal ones those that go on from the cursor.
  static bool better(const Match& a, const Match& b, const Cursor& cursor);
  // The cursor after `token`, whose best match was `match`.
  Cursor advanced(const Cursor& cursor, int token, const Match& match) const;

 private:
  static constexpr std::array<int, 3> kKeyLengths = {4, 2, 1};

  int match_length(std::span<const int> suffix, int place) const;

  std::vector<int> tokens_;
  int predicted_, text_start_;
  std::unordered_map<int, int> occurrences_;
  std::unordered_map<uint32_t, int> latest_;                  // a context's key -> the last place after it
  std::vector<std::array<int, kKeyLengths.size()>> earlier_;  // [place] -> the place before with that key
};

}  // namespace forerun

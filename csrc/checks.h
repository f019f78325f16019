// Checks of what callers hand in. A failure reaches Python as a ValueError.
#pragma once

#include <span>
#include <stdexcept>

namespace forerun {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void require_tokens(std::span<const int> tokens, int vocab_size) {
  for (int token : tokens) require(token >= 0 && token < vocab_size, "a token is outside the vocabulary");
}

inline void require_tree(std::span<const int> parents, size_t nodes) {
  require(nodes > 0 && parents.size() == nodes, "a tree needs a root, and a parent for each token");
  for (int node = 0; node < std::ssize(parents); ++node)
    require(node ? parents[node] >= 0 && parents[node] < node : parents[0] == -1,
            "a parent must come before its children");
}

}  // namespace forerun

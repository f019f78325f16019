// Trained heads: Medusa, Clover and Clover-2. src/forerun/heads/network.py is the same arithmetic in PyTorch.
#pragma once

#include <optional>

#include "layers/decoder_stack.h"

namespace forerun {

// Mixes a token into a state. With `key_value` it is an Attention Decoder; without, `input` is an MLP over both.
struct Merger {
  std::vector<float> norm;
  Matrix input;
  std::optional<Matrix> key_value;
};

struct Head {
  Matrix linear;  // over the state, or over the state and the token
  std::vector<float> norm;
};

// The matrices' memory belongs to the caller.
struct HeadsWeights {
  Matrix model_head;             // its rows, at unit RMS, stand for tokens
  Matrix draft_head;             // its rows for the reduced vocabulary
  int groups;                    // an Attention Decoder's heads
  bool residual;                 // a head is state + SiLU(linear); else the linear map alone
  std::optional<Merger> entry;   // mixes the first token in before the block, in place of `merger`
  std::optional<Merger> merger;  // mixes in each draft token
  std::vector<Head> heads;
};

// Where the likeliest entries of the reduced vocabulary go: [row][k].
struct DraftTokens {
  int32_t* tokens;
  float* probabilities;
  int rows, k;
};

// Works level by level over all requests' trees, so that each weight is read once a level. Not thread-safe.
class Heads {
 public:
  Heads(DecoderStack block, HeadsWeights weights);

  const CacheShape& cache_shape() const { return block_.cache_shape(); }

  // Adds runs of the model's hidden states to their caches. A run's tokens are those that followed its states.
  // The first head drafts after each run's last n_logits states.
  void start(const std::vector<TreeInput>& runs, std::span<const float> states, const DraftTokens& out);
  // The next head drafts after each of these tokens, whose parents are rows of the last level's output.
  void descend(std::span<const int> parents, std::span<const int> tokens, const DraftTokens& out);

 private:
  void embed(std::span<const int> tokens);
  void merge(const Merger& merger, Rows& states, int count);
  void run_head(const DraftTokens& out);
  // Concatenates each state, after an RMSNorm if there is a gain, with its token's embedding.
  void pair_up(Rows& states, int count, const float* gain);

  DecoderStack block_;
  HeadsWeights weights_;
  int width_;
  int level_ = 0, level_rows_ = 0;
  std::vector<int> tokens_;
  Rows states_, parents_, embedded_, paired_, queries_, keys_values_, outputs_, logits_;
};

}  // namespace forerun

// llama_logits MODEL.gguf TOKENS_PER_TEXT SCORED f16|q8 < int32 token ids > float32 logits of the last SCORED of each.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "llama.h"

int main(int count, char** arguments) {
  if (count != 5) return 2;
  int length = std::atoi(arguments[2]), first = length - std::atoi(arguments[3]);
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params options = llama_context_default_params();
  options.n_ctx = options.n_batch = length;
  options.n_threads = options.n_threads_batch = std::thread::hardware_concurrency();
  options.type_k = options.type_v = arguments[4][0] == 'q' ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;
  llama_context* context = llama_init_from_model(model, options);
  int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

  std::vector<llama_token> tokens(length);
  std::vector<int8_t> wanted(length, 1);
  std::fill_n(wanted.begin(), first, 0);
  while (std::fread(tokens.data(), sizeof(llama_token), length, stdin) == tokens.size()) {
    llama_memory_clear(llama_get_memory(context), true);
    llama_batch batch = llama_batch_get_one(tokens.data(), length);
    batch.logits = wanted.data();
    if (llama_decode(context, batch) != 0) return 1;
    for (int row = first; row < length; ++row)
      std::fwrite(llama_get_logits_ith(context, row), sizeof(float), vocabulary, stdout);
  }
}

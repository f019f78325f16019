#include "models/transformer.h"

#include <algorithm>

#include "checks.h"

namespace forerun {

Transformer::Transformer(DecoderStack body, const Matrix& embedding, float embedding_scale,
                         std::span<const float> final_norm, const Matrix& head, float logit_cap)
    : body_(std::move(body)),
      embedding_(embedding),
      head_(head),
      embedding_scale_(embedding_scale),
      logit_cap_(logit_cap),
      final_norm_(padded_gains(final_norm)) {
  int hidden = body_.width();
  require(cache_shape().attends(), "the model has no layers with attention");
  require(embedding.inputs == hidden && head.inputs == hidden && head.outputs <= embedding.outputs &&
              std::ssize(final_norm) == hidden,
          "the output head does not fit the embedding");
}

void Transformer::forward(const std::vector<TreeInput>& trees, std::span<float> logits,
                          const std::function<void()>& poll, DecoderStack::Finish finish) {
  body_.begin(trees, embedding_.outputs);
  require(logits.size() >= size_t(body_.n_outputs()) * logits_stride(), "the buffer for the logits is too small");
  std::vector<int> tokens = new_tokens(trees);
  Linear& linear = body_.linear;
  linear.pool.run(body_.rows(), [&](int row, int) {
    linear.kernels.unpack_row(embedding_, tokens[row], body_.hidden[row]);
    for (float& value : std::span(body_.hidden[row], body_.width())) value *= embedding_scale_;
  });
  body_.run(trees, finish, poll);
  linear.capped(body_.outputs, body_.n_outputs(), final_norm_.data(), head_, logit_cap_,
                {logits.data(), size_t(logits_stride())});
}

void Transformer::states(std::span<float> out) {
  size_t hidden = body_.width();
  require(out.size() == body_.rows() * hidden, "the buffer does not fit the states of the last pass");
  for (int row = 0; row < body_.rows(); ++row) std::copy_n(body_.hidden[row], hidden, &out[row * hidden]);
}

}  // namespace forerun

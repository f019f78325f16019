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
  require(cache_shape().attends() && !body_.takes_joined(), "the model lacks attention, or the norm before it");
  require(embedding.inputs == hidden && head.inputs == hidden && head.outputs <= embedding.outputs &&
              std::ssize(final_norm) == hidden,
          "the output head does not fit the embedding");
  check_adapter(embedding, hidden, embedding.outputs);
}

void Transformer::forward(const std::vector<TreeInput>& trees, std::span<float> logits,
                          const std::function<void()>& poll, Kept kept, const std::vector<int>& taps) {
  require(std::ranges::all_of(taps, [&](int layer) { return layer >= 0 && layer < body_.layers(); }),
          "a tap must name a layer");
  body_.begin(trees, embedding_.outputs);
  require(logits.size() >= size_t(body_.n_outputs()) * logits_stride(), "the buffer for the logits is too small");
  std::vector<int> tokens = new_tokens(trees);
  Linear& linear = body_.linear;
  linear.pool.run(body_.rows(), [&](int row, int) {
    linear.embed(embedding_, tokens[row], body_.hidden[row]);
    for (float& value : std::span(body_.hidden[row], body_.width())) value *= embedding_scale_;
  });
  size_t width = body_.width();
  bool taps_late = std::ranges::any_of(taps, [&](int layer) { return layer > body_.last_to_store(); });
  kept_ = kept == Kept::all_taps && taps_late ? Kept::all_nodes : kept;
  n_states_ = kept == Kept::output_nodes ? body_.n_outputs() : body_.rows(), tapped_width_ = taps.size() * width;
  if (tapped_width_) tapped_.reserve(n_states_, tapped_width_);
  auto before_layer = [&, layer = 0]() mutable {
    for (size_t tap = 0; tap < taps.size(); ++tap)
      for (int index = 0; taps[tap] == layer && index < n_states_; ++index)
        std::copy_n(state(index), width, tapped_[index] + tap * width);
    ++layer;
  };
  before_layer();
  auto finish = kept_ == Kept::all_nodes ? DecoderStack::Finish::all_nodes : DecoderStack::Finish::output_nodes;
  body_.run(trees, finish, [&] { before_layer(), poll(); });
  linear.capped(body_.outputs, body_.n_outputs(), final_norm_.data(), head_, logit_cap_,
                {logits.data(), size_t(logits_stride())});
}

void Transformer::states(std::span<float> out) {
  size_t stride = tapped_width_ + body_.width();
  require(out.size() == n_states_ * stride, "the buffer does not fit the states of the last pass");
  for (int index = 0; index < n_states_; ++index) {
    if (tapped_width_) std::copy_n(tapped_[index], tapped_width_, &out[index * stride]);
    float* last = &out[index * stride + tapped_width_];
    kept_ == Kept::all_taps ? std::fill_n(last, body_.width(), 0) : std::copy_n(state(index), body_.width(), last);
  }
}

}  // namespace forerun

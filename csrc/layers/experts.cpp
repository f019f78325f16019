#include "layers/experts.h"

#include <algorithm>
#include <cmath>

namespace forerun {
namespace {

// The kernel's own probabilities leave out the far tail, which will do only for a drafter.
void softmax_of_chosen(std::span<const float> logits, std::span<const int32_t> chosen, bool normalised,
                       float* weights) {
  double peak = logits[chosen[0]], total = 0;
  if (normalised)
    for (int32_t expert : chosen) total += std::exp(logits[expert] - peak);
  else
    for (float logit : logits) total += std::exp(logit - peak);
  for (int32_t expert : chosen) *weights++ = std::exp(logits[expert] - peak) / total;
}

void choose_by_softmax(const Kernels& kernels, const Router& router, std::span<float> logits, std::span<int32_t> chosen,
                       float* weights) {
  for (size_t expert = 0; expert < router.bias.size(); ++expert) logits[expert] += router.bias[expert];
  kernels.top_k(logits.data(), logits.size(), chosen.size(), chosen.data(), weights);
  softmax_of_chosen(logits, chosen, router.normalised, weights);
}

void choose_by_sigmoid(const Kernels& kernels, const Router& router, std::span<float> logits, float* scores,
                       std::span<int32_t> chosen, float* weights) {
  std::fill_n(scores, logits.size(), 1);
  kernels.gate(scores, logits.data(), logits.size(), Gate::sigmoid);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = scores[i] + (router.bias.empty() ? 0 : router.bias[i]);
  kernels.top_k(logits.data(), logits.size(), chosen.size(), chosen.data(), weights);
  float total = 1e-6f;
  for (int32_t expert : chosen) total += scores[expert];
  for (int32_t expert : chosen) *weights++ = scores[expert] / (router.normalised ? total : 1);
}

}  // namespace

void Router::pad(int width) {
  norm = padded_gains(norm);
  if (shared) shared->norm = padded_gains(shared->norm);
  for (std::vector<float>* biases : {&gate_bias, &up_bias}) {
    size_t experts = biases->size() / width, stride = round_up(width, kPanel);
    std::vector<float> padded(experts * stride);
    for (size_t expert = 0; expert < experts; ++expert)
      std::copy_n(&(*biases)[expert * width], width, &padded[expert * stride]);
    *biases = std::move(padded);
  }
}

void Experts::add(Linear& linear, const Router& router, const float* norm, std::span<const Matrix> gate_up,
                  const Matrix& down, float scale, RowSpan rows, int count, RowSpan sums) {
  if (count == 0) return;
  n_experts_ = router.matrix.outputs, used_ = router.used;
  int slots = count * used_, width = router.matrix.inputs;
  encoded_.reserve(slots, std::max(width, down.inputs)), gated_.reserve(slots, down.inputs);
  outputs_.reserve(slots, width), scales_.resize(slots);
  route(linear, router, rows, count);
  sort_by_expert();
  if (router.shared) run_shared(linear, router, rows, count);

  const float* gate_bias = router.gate_bias.empty() ? nullptr : router.gate_bias.data();
  if (gate_up.size() == 2) {
    encode_rows(linear, norm, gate_up[0], rows, count);
    multiply(linear, gate_up[0], reduce(linear, gate_up[0], rows, norm), Epilogue::store, gated_, gate_bias);
  }
  encode_rows(linear, norm, gate_up.back(), rows, count);
  multiply(linear, gate_up.back(), reduce(linear, gate_up.back(), rows, norm),
           gate_up.size() == 2 ? Epilogue::gate_by_out : Epilogue::gate, gated_,
           gate_bias ? router.up_bias.data() : nullptr, gate_bias);
  encode_gated(linear, down, scale);
  multiply(linear, down, reduce(linear, down, gated_, nullptr), Epilogue::store, outputs_);
  linear.pool.run(count, [&](int row, int) { add_row(linear, router, row, scale, sums[row]); });
}

void Experts::add_row(Linear& linear, const Router& router, int row, float scale, float* sum) {
  int width = router.matrix.inputs;
  auto add = [&](const float* values, float weight) {
    for (int i = 0; i < width; ++i) sum[i] += values[i] * weight;
  };
  for (const Choice& choice : std::span(choices_).subspan(row * used_, used_)) {
    add(outputs_[choice.slot], 1);
    if (!router.down_bias.empty())
      add(&router.down_bias[size_t(groups_[choice.group].expert) * width], scales_[choice.slot]);
  }
  rms_norm(linear.kernels, sum, width, router.out_norm, linear.epsilon);
  if (!router.shared) return;
  rms_norm(linear.kernels, shared_outputs_[row], width, router.shared->out_norm, linear.epsilon);
  add(shared_outputs_[row], router.shared->logit ? scale / (1 + std::exp(-double{shared_logits_[row][0]})) : scale);
}

void Experts::route(Linear& linear, const Router& router, RowSpan rows, int count) {
  logits_.reserve(count, n_experts_), scores_.reserve(count, n_experts_);
  experts_.resize(count * used_), weights_.resize(count * used_);
  linear(rows, count, router.norm.data(), router.matrix, Epilogue::store, logits_);
  linear.pool.run(count, [&](int row, int) {
    std::span chosen = std::span(experts_).subspan(row * used_, used_);
    std::span logits(logits_[row], n_experts_);
    if (router.sigmoid)
      choose_by_sigmoid(linear.kernels, router, logits, scores_[row], chosen, &weights_[row * used_]);
    else
      choose_by_softmax(linear.kernels, router, logits, chosen, &weights_[row * used_]);
    for (int rank = 0; rank < used_ && !router.scales.empty(); ++rank)
      weights_[row * used_ + rank] *= router.scales[chosen[rank]];
  });
}

void Experts::run_shared(Linear& linear, const Router& router, RowSpan rows, int count) {
  const SharedExpert& shared = *router.shared;
  shared_logits_.reserve(count, 1), shared_gated_.reserve(count, shared.down.inputs);
  shared_outputs_.reserve(count, shared.down.outputs);
  if (shared.logit) linear(rows, count, router.norm.data(), *shared.logit, Epilogue::store, shared_logits_);
  linear.gated(rows, count, shared.norm.data(), shared.gate_up, shared_gated_);
  linear(shared_gated_, count, nullptr, shared.down, Epilogue::store, shared_outputs_);
}

void Experts::sort_by_expert() {
  next_.assign(n_experts_, {}), groups_.clear(), choices_.clear();
  for (int32_t expert : experts_) ++next_[expert].slot;
  for (int expert = 0, first = 0; expert < n_experts_; ++expert)
    if (int slots = next_[expert].slot) {
      next_[expert] = {static_cast<int>(groups_.size()), first};
      groups_.push_back({expert, first, slots});
      first += slots;
    }
  for (int32_t expert : experts_) choices_.push_back({next_[expert].group, next_[expert].slot++});
}

EncodedRows Experts::inputs_of(const Group& group, const Matrix& weights) {
  auto* blocks = reinterpret_cast<uint8_t*>(encoded_[0]) + group.first_slot * encoded_row_bytes(weights);
  return {blocks, &scales_[group.first_slot], group.slots};
}

// Each row is encoded once, and copied to its slots.
void Experts::encode_rows(Linear& linear, const float* norm, const Matrix& weights, RowSpan rows, int count) {
  size_t unit = encoded_unit_bytes(weights.format), units = encoded_row_bytes(weights) / unit;
  one_row_.reserve(linear.pool.size(), weights.inputs);
  linear.pool.run(count, [&](int row, int thread) {
    auto* encoded = reinterpret_cast<uint8_t*>(one_row_[thread]);
    linear.kernels.encode(rows[row], norm, weights.format, 0, ceil_div(weights.inputs, kBlock), {encoded, nullptr, 1},
                          0);
    float factor = linear.kernels.inverse_rms(rows[row], weights.inputs, linear.epsilon);
    for (const Choice& choice : std::span(choices_).subspan(row * used_, used_)) {
      const Group& group = groups_[choice.group];
      uint8_t* place = inputs_of(group, weights).blocks + (choice.slot - group.first_slot) * unit;
      for (size_t i = 0; i < units; ++i) std::copy_n(encoded + i * unit, unit, place + i * group.slots * unit);
      scales_[choice.slot] = factor;
    }
  });
}

void Experts::encode_gated(Linear& linear, const Matrix& weights, float scale) {
  for (size_t i = 0; i < choices_.size(); ++i) scales_[choices_[i].slot] = weights_[i] * scale;
  linear.pool.run(groups_.size(), [&](int index, int) {
    const Group& group = groups_[index];
    for (int row = 0; row < group.slots; ++row)
      linear.kernels.encode(gated_[group.first_slot + row], nullptr, weights.format, 0,
                            ceil_div(weights.inputs, kBlock), inputs_of(group, weights), row);
  });
}

// [slot][rank], if the experts have adapters. `in` has a row for each token before a norm, or else for each slot.
const float* Experts::reduce(Linear& linear, const Matrix& weights, RowSpan in, const float* norm) {
  if (!weights.adapter) return nullptr;
  check_adapter(weights, weights.outputs, weights.inputs, n_experts_);
  size_t ranks = weights.adapter->ranks;
  reduced_.assign(choices_.size() * ranks, 0);
  linear.pool.run(choices_.size(), [&](int index, int) {
    auto [group, slot] = choices_[index];
    linear.add_reduced(*weights.adapter, groups_[group].expert, {in[norm ? index / used_ : slot], 0}, 1, norm, 0,
                       weights.inputs, &reduced_[slot * ranks]);
  });
  return reduced_.data();
}

void Experts::multiply(Linear& linear, const Matrix& weights, const float* reduced, Epilogue epilogue, Rows& out,
                       const float* bias, const float* gate_bias) {
  int panels = weights.outputs / n_experts_ / kPanel / (epilogue == Epilogue::gate ? 2 : 1);
  int own = epilogue == Epilogue::gate ? 1 : linear.task_panels(groups_.size() * panels), tasks = ceil_div(panels, own);
  linear.pool.run(groups_.size() * tasks, [&](int task, int) {
    const Group& group = groups_[task / tasks];
    int first = task % tasks * own;
    Product product{weights,
                    inputs_of(group, weights),
                    epilogue,
                    out[group.first_slot],
                    out.stride(),
                    linear.activation,
                    group.expert * panels,
                    bias,
                    gate_bias};
    if (reduced) product.reduced = reduced + size_t(group.first_slot) * weights.adapter->ranks;
    linear.kernels.multiply(product, first, std::min(panels, first + own));
  });
}

}  // namespace forerun

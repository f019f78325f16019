// How Python hands over a stack's weights: a layer at a time, and then what completes that layer.
#include <nanobind/stl/optional.h>

#include "bindings/cpu.h"
#include "checks.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

using Matrices = std::vector<PackedMatrix>;

void make_shape(AttentionShape* self, int kv_heads, int head_dim, int window, const std::vector<float>& frequencies,
                float gain, const std::vector<float>& long_frequencies, float query_growth, int period) {
  new (self) AttentionShape{kv_heads, head_dim, window, {frequencies, gain, long_frequencies, query_growth, period}};
}

void make(Layers* self, int hidden, int heads, int max_context, float epsilon, float attention_scale,
          float residual_scale, bool gated_attention, bool value_norm, Activation activation,
          const AttentionShape& full, const AttentionShape& sliding, CacheType cache_type) {
  StackWeights weights{hidden, heads, max_context, epsilon, attention_scale, activation, {full, sliding}, {}};
  weights.residual_scale = residual_scale, weights.gated_attention = gated_attention, weights.value_norm = value_norm;
  new (self) Layers{{}, std::move(weights), cache_type};
}

void add_embeddings(Layers& self, const PackedMatrix& table, const PackedMatrix& projection, Gains norm) {
  self.weights.embeddings = {self.retain(table), self.retain(projection), copy_of(norm)};
}

void add(Layers& self, Gains attention_norm, const Matrices& qkv, Projects projects, Gains qkv_bias, Gains query_norm,
         Gains key_norm, bool sliding, bool rotates, Gains sinks, const PackedMatrix& out, Gains out_bias,
         Gains out_norm, Gains mlp_norm, const Matrices& gate_up, const PackedMatrix& down, Gains down_norm,
         float scale) {
  self.weights.layers.push_back({copy_of(attention_norm), self.retain(qkv), copy_of(qkv_bias), copy_of(query_norm),
                                 copy_of(key_norm), sliding, self.retain(out), copy_of(out_norm), copy_of(mlp_norm),
                                 self.retain(gate_up), self.retain(down), copy_of(down_norm), projects, rotates,
                                 copy_of(sinks), copy_of(out_bias), scale});
}

Layer& last(Layers& self) {
  require(!self.weights.layers.empty(), "there is no layer yet");
  return self.weights.layers.back();
}

void add_router(Layers& self, Gains norm, const PackedMatrix& matrix, int used, bool normalised, bool sigmoid,
                Gains bias, Gains scales, Gains gate_bias, Gains up_bias, Gains down_bias, Gains out_norm) {
  last(self).router = {copy_of(norm),      self.retain(matrix), used,
                       normalised,         copy_of(bias),       copy_of(scales),
                       copy_of(gate_bias), copy_of(up_bias),    copy_of(down_bias),
                       copy_of(out_norm)};
  last(self).router->sigmoid = sigmoid;
}

void add_shared_expert(Layers& self, const std::optional<PackedMatrix>& logit, Gains norm, const Matrices& gate_up,
                       const PackedMatrix& down, Gains out_norm) {
  require(last(self).router.has_value(), "a shared expert needs a router");
  last(self).router->shared = {logit ? std::optional(self.retain(*logit)) : std::nullopt, copy_of(norm),
                               self.retain(gate_up), self.retain(down), copy_of(out_norm)};
}

void add_recurrence(Layers& self, RecurrentKind kind, int key_heads, int value_heads, int key_dim, int value_dim,
                    int taps, bool tiled, Gains convolution, Gains rates, Gains step_bias, Gains norm,
                    Gains convolution_bias, Gains skips) {
  RecurrentShape shape{kind, key_heads, value_heads, key_dim, value_dim, taps, tiled};
  last(self).recurrent = {shape,         copy_of(convolution),      copy_of(rates), copy_of(step_bias),
                          copy_of(norm), copy_of(convolution_bias), copy_of(skips)};
}

void add_intake(Layers& self, const PackedMatrix& gate, const PackedMatrix& projection, Gains norm) {
  last(self).intake = {self.retain(gate), self.retain(projection), copy_of(norm)};
}

using ConvolutionParts = std::tuple<PackedMatrix, Gains>;

void add_convolutions(Layers& self, int taps, const ConvolutionParts& mixer, const ConvolutionParts& mlp) {
  auto made = [&](const ConvolutionParts& parts) {
    return SlotConvolution{self.retain(std::get<0>(parts)), copy_of(std::get<1>(parts)), taps};
  };
  last(self).mixer_convolution = made(mixer), last(self).mlp_convolution = made(mlp);
}

void read_blocks(Layers& self, bool full_bidirectional, bool sliding_bidirectional) {
  self.weights.shapes[0].bidirectional = full_bidirectional,
  self.weights.shapes[1].bidirectional = sliding_bidirectional;
  self.weights.keeps_pages = true;
}

}  // namespace

void bind_layers(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("clamped_swiglu", Activation::clamped_swiglu);
  nb::enum_<Projects>(module, "Projects")
      .value("queries", Projects::queries)
      .value("keys", Projects::keys)
      .value("values", Projects::values);
  nb::enum_<RecurrentKind>(module, "RecurrentKind")
      .value("delta_net", RecurrentKind::delta_net)
      .value("mamba", RecurrentKind::mamba)
      .value("convolution", RecurrentKind::convolution);
  nb::class_<AttentionShape>(module, "AttentionShape")
      .def("__init__", make_shape, "kv_heads"_a, "head_dim"_a, "window"_a, "frequencies"_a, "gain"_a,
           "long_frequencies"_a, "query_growth"_a, "period"_a);
  nb::class_<Layers>(module, "Layers")
      .def("__init__", make, "hidden"_a, "heads"_a, "max_context"_a, "epsilon"_a, "attention_scale"_a,
           "residual_scale"_a, "gated_attention"_a, "value_norm"_a, "activation"_a, "full"_a, "sliding"_a,
           "cache_type"_a)
      .def("add_embeddings", add_embeddings, "table"_a, "projection"_a, "norm"_a)
      .def("add", add, "attention_norm"_a, "qkv"_a, "projects"_a, "qkv_bias"_a, "query_norm"_a, "key_norm"_a,
           "sliding"_a, "rotates"_a, "sinks"_a, "out"_a, "out_bias"_a, "out_norm"_a, "mlp_norm"_a, "gate_up"_a,
           "down"_a, "down_norm"_a, "scale"_a)
      .def("add_router", add_router, "norm"_a, "matrix"_a, "used"_a, "normalised"_a, "sigmoid"_a, "bias"_a, "scales"_a,
           "gate_bias"_a, "up_bias"_a, "down_bias"_a, "out_norm"_a)
      .def("add_shared_expert", add_shared_expert, "logit"_a.none(), "norm"_a, "gate_up"_a, "down"_a, "out_norm"_a)
      .def("add_recurrence", add_recurrence, "kind"_a, "key_heads"_a, "value_heads"_a, "key_dim"_a, "value_dim"_a,
           "taps"_a, "tiled"_a, "convolution"_a, "rates"_a, "step_bias"_a, "norm"_a, "convolution_bias"_a, "skips"_a)
      .def("add_intake", add_intake, "gate"_a, "projection"_a, "norm"_a)
      .def("add_convolutions", add_convolutions, "taps"_a, "mixer"_a, "mlp"_a)
      .def("read_blocks", read_blocks, "full_bidirectional"_a, "sliding_bidirectional"_a)
      .def("borrow_caches", [](Layers& self, const KvCache& like) { self.weights.borrowed = like.shape(); });
}

}  // namespace forerun

#include "layers/delta_net.h"

#include <algorithm>
#include <cmath>

namespace forerun {
namespace {

constexpr float kL2Epsilon = 1e-6f;
constexpr int kMaxSide = 1024;  // heads, or a head's width

// What one head needs of one node.
struct Prepared {
  Prepared(float* first, const DeltaShape& shape, int node)
      : query(first + node * floats(shape)),
        key(query + shape.key_dim),
        value(key + shape.key_dim),
        decay(value[shape.value_dim]),
        beta(value[shape.value_dim + 1]) {}

  static size_t floats(const DeltaShape& shape) { return 2 * shape.key_dim + shape.value_dim + kPanel; }

  float *query, *key, *value;
  float &decay, &beta;
};

double softplus(double x) { return std::max(x, 0.) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

bool DeltaNet::fits() const {
  auto within = [](int size, int unit) { return size > 0 && size <= kMaxSide && size % unit == 0; };
  return within(shape.key_heads, 1) && within(shape.value_heads, shape.key_heads) && within(shape.key_dim, kPanel) &&
         within(shape.value_dim, kPanel) && shape.taps > 0 && shape.taps <= kMaxTaps &&
         std::ssize(convolution) == shape.taps * shape.channels() && std::ssize(rates) == shape.value_heads &&
         std::ssize(step_bias) == shape.value_heads && std::ssize(norm) == shape.value_dim;
}

void Recurrence::add(RecurrentState& state, std::span<const int> parents, int computed) {
  int count = parents.size(), first = nodes_.size(), places = 0;
  walks_.push_back({&state, first, count, computed, static_cast<int>(rows_.size())});
  std::vector<int> last_children(count), unused;
  for (int node = 1; node < count; ++node) last_children[parents[node]] = node;
  for (int node = 0; node < count; ++node) {
    int parent = parents[node], place;
    if (node && last_children[parent] == node)
      place = nodes_[first + parent].place;
    else if (unused.empty())
      place = places++;
    else
      place = unused.back(), unused.pop_back();
    if (!last_children[node]) unused.push_back(place);
    nodes_.push_back({node, parent, place});
    if (node >= computed) rows_.push_back({&state, node});
  }
  places_ = std::max(places_, places);
}

void Recurrence::reserve(const DeltaShape& shape) {
  prepared_.reserve(pool_.size(), std::ranges::max(walks_, {}, &Walk::nodes).nodes * Prepared::floats(shape));
  states_.reserve(pool_.size(), size_t(places_) * shape.key_dim * kPanel);
}

void Recurrence::run(const DeltaNet& net, int layer, Rows& projected) {
  const DeltaShape& shape = net.shape;
  reserve(shape), mixed.reserve(rows_.size(), shape.values());
  pool_.run(rows_.size(), [&](int row, int) {
    std::copy_n(projected[row] + shape.values(), shape.input_width(), rows_[row].state->input(layer, rows_[row].node));
  });
  pool_.run(walks_.size() * shape.value_heads, [&](int task, int thread) {
    const Walk& walk = walks_[task / shape.value_heads];
    int head = task % shape.value_heads, column = head * shape.value_dim;
    advance(net, layer, head, walk, thread, nullptr);
    for (int row = walk.first_row; row < walk.first_row + walk.nodes - walk.computed; ++row)
      norm_and_gate(net, mixed[row] + column, projected[row] + column);
  });
}

void Recurrence::commit(std::span<const DeltaNet* const> nets, RecurrentState& state, std::span<const int> path) {
  const DeltaShape& shape = nets[0]->shape;
  int count = path.size();
  clear();
  for (int depth = 0; depth < count; ++depth) nodes_.push_back({path[depth], depth - 1, 0});
  walks_.push_back({&state, 0, count, count, 0});
  reserve(shape);
  RecurrentState next = state.successor();
  pool_.run(nets.size() * shape.value_heads, [&](int task, int thread) {
    int layer = task / shape.value_heads;
    advance(*nets[layer], layer, task % shape.value_heads, walks_[0], thread, &next);
  });
  pool_.run(nets.size(), [&](int layer, int) {
    for (int back = 1 - shape.taps; back < 0; ++back) {  // oldest first, since `next` may be the same memory
      int depth = count + back;
      std::copy_n(state.input(layer, depth < 0 ? depth : path[depth]), shape.input_width(), next.input(layer, back));
    }
  });
  state = std::move(next);
}

void Recurrence::prepare(const DeltaNet& net, int layer, int head, const Walk& walk, int node, float* out) const {
  const DeltaShape& shape = net.shape;
  const Node* nodes = &nodes_[walk.first_node];
  const float* inputs[kMaxTaps];
  for (int tap = shape.taps - 1, at = node; tap >= 0; --tap, at = at < 0 ? at - 1 : nodes[at].parent)
    inputs[tap] = walk.state->input(layer, at < 0 ? at : nodes[at].input);
  auto convolve = [&](int channel, int size, float* values) {
    kernels_.convolve(inputs, 2 * shape.value_heads + channel, &net.convolution[channel], shape.taps, shape.channels(),
                      size, values);
  };
  auto with_length = [&](int channel, float length, float* values) {
    convolve(channel, shape.key_dim, values);
    float factor = kernels_.inverse_rms(values, shape.key_dim, kL2Epsilon / shape.key_dim);
    factor *= length / std::sqrt(float(shape.key_dim));
    for (float& value : std::span(values, shape.key_dim)) value *= factor;
  };
  Prepared prepared(out, shape, node);
  int key_head = shape.tiled ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
  int keys = shape.key_heads * shape.key_dim, column = key_head * shape.key_dim;
  if (node >= walk.computed) with_length(column, 1 / std::sqrt(float(shape.key_dim)), prepared.query);
  with_length(keys + column, 1, prepared.key);
  convolve(2 * keys + head * shape.value_dim, shape.value_dim, prepared.value);
  const float* own = inputs[shape.taps - 1];
  prepared.beta = 1 / (1 + std::exp(-double{own[head]}));
  // The floor keeps slow denormals out of the state.
  prepared.decay =
      std::exp(std::max(-40., net.rates[head] * softplus(own[shape.value_heads + head] + net.step_bias[head])));
}

// A state's columns are independent, so the tree is walked for a panel of them at a time, within the first-level cache.
void Recurrence::advance(const DeltaNet& net, int layer, int head, const Walk& walk, int thread,
                         const RecurrentState* next) {
  const DeltaShape& shape = net.shape;
  const Node* nodes = &nodes_[walk.first_node];
  for (int node = 0; node < walk.nodes; ++node) prepare(net, layer, head, walk, node, prepared_[thread]);
  for (int column = 0; column < shape.value_dim; column += kPanel) {
    size_t out_column = head * shape.value_dim + column, start = out_column * shape.key_dim;
    auto state_of = [&](int node) {
      if (node < 0) return walk.state->matrices(layer) + start;
      return next ? next->matrices(layer) + start
                  : states_[thread] + size_t(nodes[node].place) * shape.key_dim * kPanel;
    };
    for (int node = 0; node < walk.nodes; ++node) {
      Prepared prepared(prepared_[thread], shape, node);
      bool has_row = node >= walk.computed;
      kernels_.delta_step({
          .from = state_of(nodes[node].parent),
          .to = state_of(node),
          .key_dim = shape.key_dim,
          .key = prepared.key,
          .value = prepared.value + column,
          .decay = prepared.decay,
          .beta = prepared.beta,
          .query = has_row ? prepared.query : nullptr,
          .out = has_row ? mixed[walk.first_row + node - walk.computed] + out_column : nullptr,
      });
    }
  }
}

void Recurrence::norm_and_gate(const DeltaNet& net, float* values, const float* gates) const {
  int size = net.shape.value_dim;
  rms_norm(kernels_, values, size, net.norm, epsilon_);
  kernels_.gate(values, gates, size, Gate::silu);
}

}  // namespace forerun

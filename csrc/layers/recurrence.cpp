#include "layers/recurrence.h"

#include <algorithm>
#include <cmath>

namespace forerun {
namespace {

constexpr float kL2Epsilon = 1e-6f;

// What one head needs of one node.
struct Prepared {
  Prepared(float* first, const RecurrentShape& shape, int node)
      : query(first + node * floats(shape)),
        key(query + shape.key_dim),
        value(key + shape.key_dim),
        decay(value[shape.value_dim]),
        beta(value[shape.value_dim + 1]) {}

  static size_t floats(const RecurrentShape& shape) { return 2 * shape.key_dim + shape.value_dim + kPanel; }

  float *query, *key, *value;
  float &decay, &beta;
};

double softplus(double x) { return std::max(x, 0.) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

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
    if (node >= computed) rows_.push_back({static_cast<int>(walks_.size()) - 1, node});
  }
  places_ = std::max(places_, places);
}

// For so many states at once: those of a pass's trees in one layer, or those of one path in all layers.
void Recurrence::plan(const RecurrentShape& shape, int states) {
  prepared_.reserve(pool_.size(), std::ranges::max(walks_, {}, &Walk::nodes).nodes * Prepared::floats(shape));
  states_.reserve(pool_.size(), size_t(places_) * shape.key_dim * kPanel);
  constexpr int kTasksPerThread = 4;
  int group = shape.value_heads / shape.key_heads, step = shape.tiled ? shape.key_heads : 1;
  int most = std::clamp(states * shape.value_heads / (kTasksPerThread * pool_.size()), 1, group);
  tasks_.clear();
  for (int key_head = 0; key_head < shape.key_heads; ++key_head)
    for (int done = 0; done < group; done += most)
      tasks_.push_back(
          {key_head, key_head * (shape.tiled ? 1 : group) + done * step, std::min(most, group - done), step});
}

void Recurrence::run(const RecurrentMixer& mixer, int layer, Rows& projected) {
  const RecurrentShape& shape = mixer.shape;
  mixed.reserve(rows_.size(), shape.values());
  if (shape.kind == RecurrentKind::convolution) return run_convolution(mixer, layer, projected);
  plan(shape, walks_.size());
  pool_.run(rows_.size(), [&](int row, int) {
    auto [walk, node] = rows_[row];
    std::copy_n(projected[row] + shape.values(), shape.input_width(), walks_[walk].state->input(layer, node));
  });
  pool_.run(walks_.size() * tasks_.size(), [&](int task, int thread) {
    const Walk& walk = walks_[task / tasks_.size()];
    auto [key_head, head, count, step] = tasks_[task % tasks_.size()];
    prepare_keys(mixer, layer, key_head, walk, thread);
    for (; count > 0; --count, head += step)
      advance(mixer, layer, head, walk, thread, nullptr), finish_head(mixer, head, walk, thread, projected);
  });
  if (shape.kind != RecurrentKind::mamba) return;
  int size = shape.values() / shape.key_heads;  // the heads of one key are normed together
  pool_.run(rows_.size(), [&](int row, int) {
    for (int first = 0; first < shape.values(); first += size)
      rms_norm(kernels_, mixed[row] + first, size, std::span(mixer.norm).subspan(first, size), epsilon_);
  });
}

void Recurrence::run_convolution(const RecurrentMixer& mixer, int layer, Rows& projected) {
  int size = mixer.shape.values();
  pool_.run(rows_.size(), [&](int row, int) {
    float *parts = projected[row], *input = walks_[rows_[row].walk].state->input(layer, rows_[row].node);
    for (int i = 0; i < size; ++i) input[i] = parts[i] * parts[2 * size + i];
  });
  pool_.run(rows_.size(), [&](int row, int) {
    float *gates = projected[row] + size, *out = mixed[row];
    convolve(mixer, taps_of(mixer.shape, layer, walks_[rows_[row].walk], rows_[row].node), 0, size, out);
    for (int i = 0; i < size; ++i) out[i] *= gates[i];
  });
}

void Recurrence::commit(std::span<const RecurrentMixer* const> mixers, RecurrentState& state,
                        std::span<const int> path) {
  const RecurrentShape& shape = mixers[0]->shape;
  int count = path.size();
  clear();
  for (int depth = 0; depth < count; ++depth) nodes_.push_back({path[depth], depth - 1, 0});
  walks_.push_back({&state, 0, count, count, 0});
  RecurrentState next = state.successor();
  if (shape.kind != RecurrentKind::convolution) {
    plan(shape, mixers.size());
    pool_.run(mixers.size() * tasks_.size(), [&](int task, int thread) {
      int layer = task / tasks_.size();
      auto [key_head, head, heads, step] = tasks_[task % tasks_.size()];
      prepare_keys(*mixers[layer], layer, key_head, walks_[0], thread);
      for (; heads > 0; --heads, head += step) advance(*mixers[layer], layer, head, walks_[0], thread, &next);
    });
  }
  pool_.run(mixers.size(), [&](int layer, int) {
    for (int back = 1 - shape.taps; back < 0; ++back) {  // oldest first, since `next` may be the same memory
      int depth = count + back;
      std::copy_n(state.input(layer, depth < 0 ? depth : path[depth]), shape.input_width(), next.input(layer, back));
    }
  });
  state = std::move(next);
}

Recurrence::Taps Recurrence::taps_of(const RecurrentShape& shape, int layer, const Walk& walk, int node) const {
  const Node* nodes = &nodes_[walk.first_node];
  Taps taps;
  for (int tap = shape.taps - 1, at = node; tap >= 0; --tap, at = at < 0 ? at - 1 : nodes[at].parent)
    taps[tap] = walk.state->input(layer, at < 0 ? at : nodes[at].input);
  return taps;
}

void Recurrence::convolve(const RecurrentMixer& mixer, const Taps& taps, int channel, int size, float* out) const {
  kernels_.convolve({
      .inputs = taps.data(),
      .column = mixer.shape.columns().channels + channel,
      .weights = &mixer.convolution[channel],
      .taps = mixer.shape.taps,
      .tap_stride = size_t(mixer.shape.channels()),
      .bias = mixer.convolution_bias.empty() ? nullptr : &mixer.convolution_bias[channel],
      .silu = mixer.shape.kind != RecurrentKind::convolution,
      .size = size,
      .out = out,
  });
}

void Recurrence::prepare_keys(const RecurrentMixer& mixer, int layer, int key_head, const Walk& walk, int thread) {
  const RecurrentShape& shape = mixer.shape;
  for (int node = 0; node < walk.nodes; ++node) {
    Taps taps = taps_of(shape, layer, walk, node);
    auto fill = [&](int first, float length, float* values) {
      convolve(mixer, taps, first + key_head * shape.key_dim, shape.key_dim, values);
      if (shape.kind != RecurrentKind::delta_net) return;
      float factor = kernels_.inverse_rms(values, shape.key_dim, kL2Epsilon / shape.key_dim);
      factor *= length / std::sqrt(float(shape.key_dim));
      for (float& value : std::span(values, shape.key_dim)) value *= factor;
    };
    Prepared prepared(prepared_[thread], shape, node);
    if (node >= walk.computed) fill(shape.columns().queries, 1 / std::sqrt(float(shape.key_dim)), prepared.query);
    fill(shape.columns().keys, 1, prepared.key);
  }
}

void Recurrence::prepare_values(const RecurrentMixer& mixer, int layer, int head, const Walk& walk, int thread) {
  const RecurrentShape& shape = mixer.shape;
  RecurrentShape::Columns columns = shape.columns();
  for (int node = 0; node < walk.nodes; ++node) {
    Taps taps = taps_of(shape, layer, walk, node);
    Prepared prepared(prepared_[thread], shape, node);
    convolve(mixer, taps, columns.values + head * shape.value_dim, shape.value_dim, prepared.value);
    const float* own = taps[shape.taps - 1];
    double step = softplus(own[columns.steps + head] + mixer.step_bias[head]);
    prepared.beta = shape.kind == RecurrentKind::mamba ? step : 1 / (1 + std::exp(-double{own[head]}));
    prepared.decay = std::exp(std::max(-40., mixer.rates[head] * step));  // the floor keeps slow denormals out
  }
}

// A state's columns are independent, so the tree is walked for a panel of them at a time, within the first-level cache.
void Recurrence::advance(const RecurrentMixer& mixer, int layer, int head, const Walk& walk, int thread,
                         const RecurrentState* next) {
  const RecurrentShape& shape = mixer.shape;
  const Node* nodes = &nodes_[walk.first_node];
  prepare_values(mixer, layer, head, walk, thread);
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
      kernels_.state_step({
          .from = state_of(nodes[node].parent),
          .to = state_of(node),
          .key_dim = shape.key_dim,
          .key = prepared.key,
          .value = prepared.value + column,
          .decay = prepared.decay,
          .beta = prepared.beta,
          .delta_rule = shape.kind == RecurrentKind::delta_net,
          .query = has_row ? prepared.query : nullptr,
          .out = has_row ? mixed[walk.first_row + node - walk.computed] + out_column : nullptr,
      });
    }
  }
}

void Recurrence::finish_head(const RecurrentMixer& mixer, int head, const Walk& walk, int thread, Rows& projected) {
  int size = mixer.shape.value_dim;
  for (int node = walk.computed, row = walk.first_row; node < walk.nodes; ++node, ++row) {
    float* out = mixed[row] + head * size;
    if (mixer.shape.kind == RecurrentKind::mamba) {
      const float* value = Prepared(prepared_[thread], mixer.shape, node).value;
      for (int i = 0; i < size; ++i) out[i] += value[i] * mixer.skips[head];
    } else {
      rms_norm(kernels_, out, size, mixer.norm, epsilon_);
    }
    kernels_.gate(out, projected[row] + head * size, size, Gate::silu);
  }
}

}  // namespace forerun

// The kernels' interface. kernels.cpp is compiled once per instruction set, and
// every build gives the same bits: a row's arithmetic depends on nothing but that row.
#pragma once

#include "kernels/cache_layout.h"

namespace forerun {

struct FloatRows {
  const float* data;
  ptrdiff_t row_stride, input_stride;
};

struct EncodedRows {
  uint8_t* blocks;      // of FloatInput, ByteInput or SpanInput
  const float* scales;  // [row]; they multiply the products
  int count;
};

enum class Epilogue {
  store,        // out = product
  add,          // out += product
  gate,         // out = activation(even panel) * odd panel
  gate_by_out,  // out = activation(out) * product
  soft_cap,     // out = cap * tanh(product / cap)
};

// The last is gpt-oss's: it bounds both factors, steepens the sigmoid, and adds 1 to what is gated.
enum class Activation { silu, gelu_tanh, clamped_swiglu };

struct Product {
  Matrix weights;
  EncodedRows rows;
  Epilogue epilogue;
  float* out;  // [row][stride], with room for whole panels
  size_t stride;
  Activation activation = Activation::silu;
  int first_panel = 0;  // of the whole matrix's outputs, the one that goes to the start of `out`
  const float *bias = nullptr, *gate_bias = nullptr;  // [output], in whole panels; the second for Epilogue::gate
  float cap = 0;
  const float* reduced = nullptr;  // [row][ranks]: the rows after the first factor of the weights' adapter, if any
};

// out[row] += left[row] times some panels of one of an adapter's factors.
struct FactorProduct {
  const float* left;
  size_t left_stride;
  int rows, depth;
  const uint8_t* factor;
  Format format;
  size_t first, panel_stride;  // in values
  int panels;
  float* out;
  size_t out_stride;
};

// A tree's nodes lie in the slots after the `past` cached tokens, parents first.
struct TreeLayout {
  int past;
  const int* parents;
  const int* depths;
  const int* prefix_lengths;  // how far the path to a node runs 0, 1, 2, ..., and so is contiguous in the cache
};

// Several threads can share one Attention, in three stages that each end before the next starts. They split the
// keys, then the queries, then the values' columns, and so never a sum.
enum class Stage { all, score, weigh, mix };

constexpr int kOwnPath = -1;  // a query attends to the cache, its ancestors and itself

// Queries are numbered node * group + head, over the heads that share this KV head.
struct Attention {
  HeadCache cache;
  TreeLayout tree;
  int seen_nodes;      // kOwnPath, or so many first nodes for every query
  int window;          // how many positions a query sees, up to and with its own; 0 for all
  float scale;         // of the scores
  const float* sinks;  // [group]: the score of one more key, whose value is zero. It may be null
  int group, first_query, query_count;
  int first_node;        // that has a row in `queries` and `out`
  const float* queries;  // [node][query_stride], at the group's first head
  size_t query_stride;
  float* out;  // [node][out_stride], likewise
  size_t out_stride;
  float *scratch, *scores;  // attention_scratch() and attention_scores() floats. Only the scores are shared
  Stage stage;
  int piece, pieces;
};

// A depthwise convolution over one row for each tap.
struct Convolution {
  const float* const* inputs;
  int column;  // from which on they are read
  const float* weights;
  int taps;
  size_t tap_stride;
  const float* bias;  // it may be null
  bool silu;
  int size;  // whole panels
  float* out;
};

// One token's update of 16 columns of a head's recurrent state.
struct StateStep {
  const float* from;  // [key_dim][kPanel]
  float* to;          // likewise, and it may be the same
  int key_dim;
  const float *key, *value;
  float decay, beta;
  bool delta_rule;     // only what the state does not yet recall for this key is added
  const float* query;  // null if no output is wanted
  float* out;
};

enum class Gate { sigmoid, silu, gelu_tanh };

constexpr int kMaxRows = 1024;   // in one pass
constexpr int kMaxQueries = 24;  // in one Attention
constexpr int kMaxTopK = kPanel;

// A row of queries and one of results for each, and a copy of a block of values as bytes.
static constexpr size_t attention_scratch(int head_dim) {
  return (2 * kMaxQueries + kBlock / sizeof(float)) * round_up(head_dim, kBlock);
}
// Never a power of two, which would thrash the cache.
static constexpr size_t score_stride(int slots) { return round_up(slots, kPageSlots) + kPanel; }
// The scores, and then the weights as bytes.
static constexpr size_t attention_scores(int slots) {
  return kMaxQueries * (score_stride(slots) + ceil_div(slots, kBlock) * sizeof(ByteInput) / sizeof(float));
}

// Rows of floats are padded with zeros to whole blocks, unless a kernel says otherwise.
struct Kernels {
  const char* name;
  // Packs one panel from its unpadded rows. Returns false if a weight is not finite or does not fit.
  bool (*pack_panel)(const FloatRows& rows, const Matrix& matrix, int panel);
  void (*unpack_row)(const Matrix& matrix, int row, float* out);
  float (*inverse_rms)(const float* in, int size, float epsilon);  // needs no padding
  // Encodes the blocks from `first` up to `end` of one row, times `gain` unless that is null.
  // In the K formats they are whole spans.
  void (*encode)(const float* in, const float* gain, Format format, int first, int end, const EncodedRows& rows,
                 int row);
  // Fills the output's panels, of 16 columns each, from `first` up to `end`. Two at once can be faster.
  void (*multiply)(const Product& product, int first, int end);
  void (*multiply_factor)(const FactorProduct& product);
  // Rotates the head's first 2 * pairs values. `cos_sin` holds a cosine for each pair, then as many sines.
  void (*rope)(float* head, const float* cos_sin, int pairs);
  void (*store_kv)(const HeadCache& cache, int slot, const float* key, const float* value);
  void (*attend)(Attention attention);
  void (*convolve)(Convolution convolution);
  void (*state_step)(StateStep step);
  void (*gate)(float* values, const float* gates, int size, Gate kind);  // the gates need no padding
  // The k likeliest tokens of unpadded logits, best first, with their probabilities.
  void (*top_k)(const float* logits, int size, int k, int32_t* tokens, float* probabilities);
  // Reads memory as fast as it comes; the result only keeps the reads alive.
  float (*stream)(const uint8_t* data, size_t bytes);
};

}  // namespace forerun

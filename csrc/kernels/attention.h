// Tree attention. Every query sums its keys in the order of their positions, wherever
// they lie in the cache, so a node of a tree equals the same token in a chain.
#pragma once

#include "kernels/byte_attention.h"
#include "kernels/float_attention.h"

namespace forerun::FORERUN_ISA {

inline void store_kv(const HeadCache& cache, int slot, const float* key, const float* value) {
  if (cache.type == CacheType::q8) return store_byte_kv(cache, slot, key, value);
  (cache.type == CacheType::f16 ? store_float_kv<Half> : store_float_kv<float>)(cache, slot, key, value);
}

template <class Kind>
void run_stages(const Attention& job, int prefix) {
  Kind attention(job, prefix);
  auto is = [&](Stage stage) { return job.stage == stage || job.stage == Stage::all; };
  auto with_work = [](Range range, auto body) { range.first < range.end ? body(range) : void(); };
  if (is(Stage::score))
    with_work(share_of(attention.slots, kPageSlots, job.piece, job.pieces), [&](Range own) { attention.score(own); });
  if (is(Stage::weigh))
    with_work(share_of(job.query_count, 1, job.piece, job.pieces), [&](Range own) { attention.weigh(own); });
  // Columns first, a block's worth at least: pieces of the queries read the same values.
  int across = least(job.pieces, ceil_div(attention.width, kBlock)), down = job.pieces / across;
  if (is(Stage::mix) && job.piece < across * down)
    with_work(share_of(job.query_count, 1, job.piece / across, down),
              [&](Range own) { attention.mix(own, share_of(attention.width, kBlock, job.piece % across, across)); });
}

inline void attend(Attention job) {
  int prefix = kMaxRows;
  for (int query = job.first_query; query < job.first_query + job.query_count; ++query)
    prefix = least(prefix, job.tree.prefix_lengths[query / job.group]);
  // The pages that lie before every query's window are left out. That may leave `past` negative.
  int skipped = job.window ? most(0, job.tree.past + prefix - job.window) / kPageSlots : 0;
  job.cache.pages += skipped;
  job.tree.past -= skipped * kPageSlots;
  if (job.seen_nodes != kOwnPath) prefix = job.seen_nodes;
  if (job.cache.type == CacheType::q8) return run_stages<ByteAttention>(job, prefix);
  (job.cache.type == CacheType::f16 ? run_stages<FloatAttention<Half>> : run_stages<FloatAttention<float>>)(job,
                                                                                                            prefix);
}

}  // namespace forerun::FORERUN_ISA

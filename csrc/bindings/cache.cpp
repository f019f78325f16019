// Python's view of a KV cache, and of its memory, so that it can be stored and read back.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "memory/kv_cache.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

using Bytes = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>;

// It shares the memory as a fork would, so that outlives the cache.
Bytes view_of(const std::shared_ptr<uint8_t>& memory, size_t bytes) {
  using Share = std::shared_ptr<uint8_t>;
  nb::capsule owner(new Share(memory), [](void* share) noexcept { delete static_cast<Share*>(share); });
  return Bytes(memory.get(), {bytes}, owner);
}

std::vector<Bytes> pages_of(const KvCache& cache, bool sliding) {
  std::vector<Bytes> views;
  const KvPages& pages = cache.pages(sliding);
  for (auto& page : pages.holding(cache.length())) views.push_back(view_of(page, pages.page_bytes()));
  return views;
}

std::vector<Bytes> states_of(const KvCache& cache) {
  if (!cache.recurrent.bytes()) return {};
  return {view_of(cache.recurrent.memory(), cache.recurrent.bytes())};
}

KvCache* blank_like(const KvCache& like, int length, int dropped) {
  auto* cache = new KvCache(like.shape(), length, dropped);
  cache->is_long = like.is_long;
  return cache;
}

}  // namespace

void bind_cache(nb::module_& module) {
  module.attr("REWIND") = kRewind;
  module.attr("KERNELS_DIGEST") = FORERUN_KERNELS_DIGEST;
  nb::enum_<CacheType>(module, "CacheType")
      .value("f32", CacheType::f32)
      .value("f16", CacheType::f16)
      .value("q8", CacheType::q8);
  nb::class_<KvCache>(module, "KvCache")
      .def_prop_ro("length", &KvCache::length)
      .def_rw("is_long", &KvCache::is_long)
      .def_prop_ro("bytes", &KvCache::bytes)
      .def_prop_ro("state_bytes", [](const KvCache& cache) { return cache.recurrent.bytes(); })
      .def_prop_ro("earliest", &KvCache::earliest)
      .def_prop_ro("dropped", [](const KvCache& cache) { return cache.pages(true).dropped(); })
      .def("token_bytes", &KvCache::token_bytes, "sliding"_a)
      .def("pages", pages_of, "sliding"_a)
      .def("states", states_of)
      .def("blank", blank_like, "length"_a, "dropped"_a, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace forerun

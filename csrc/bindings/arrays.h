#pragma once

#include <nanobind/ndarray.h>

namespace forerun {

template <class T, size_t Dimensions>
using Array = nanobind::ndarray<T, nanobind::ndim<Dimensions>, nanobind::c_contig, nanobind::device::cpu>;

}  // namespace forerun

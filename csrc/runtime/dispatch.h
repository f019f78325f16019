// Chooses the kernels for this CPU.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace forerun {

// Those that this CPU can run, fastest first. The scalar reference is always last.
std::vector<const Kernels*> usable_kernels();

}  // namespace forerun

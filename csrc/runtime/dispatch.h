// Chooses the kernels for this CPU.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace forerun {

// Those that this CPU can run, the default first. The scalar reference is always last.
std::vector<const Kernels*> usable_kernels();

// Must succeed before these kernels run.
bool enable(const Kernels& kernels);

}  // namespace forerun

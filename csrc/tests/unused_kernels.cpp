// Stands in for the kernels of an instruction set that this CPU lacks, where compiling them would test nothing.
#include "kernels/kernels.h"

namespace forerun::FORERUN_ISA {

extern const Kernels kernels = {};
void multiply(const Product&, int, int) {}

}  // namespace forerun::FORERUN_ISA

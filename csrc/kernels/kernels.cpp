// Compiled once per instruction set, with FORERUN_ISA as its namespace.
#include "kernels/attention.h"
#include "kernels/encode.h"
#include "kernels/matmul.h"
#include "kernels/pack.h"
#include "kernels/recurrence.h"
#include "kernels/rowwise.h"

#define FORERUN_QUOTE(name) #name
#define FORERUN_NAME(name) FORERUN_QUOTE(name)

namespace forerun::FORERUN_ISA {

extern const Kernels kernels;
const Kernels kernels = {
    FORERUN_NAME(FORERUN_ISA),
    pack_panel,
    unpack_row,
    inverse_rms,
    encode,
    multiply,
    multiply_factor,
    rope,
    store_kv,
    attend,
    convolve,
    state_step,
    gate,
    top_k,
    stream,
};

}  // namespace forerun::FORERUN_ISA

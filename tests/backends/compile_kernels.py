"""Compiles the Triton kernels for an H100 at a 7B shape, which needs no GPU. Prints the size of each binary."""

import json

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from forerun.backends.pytorch import kernels

SHAPE = {"heads": 32, "kv_heads": 8, "head_dim": 128, "dim_block": 128, "head_block": 32, "half_block": 64}
CONSTANTS = SHAPE | {"width": 4096, "block": 4096, "splits": 8, "tile_rows": 64, "page": 64, "group": 4}
TYPES = {"count": "i32", "epsilon": "fp32", "scale": "fp32", "parts": "*fp32", "weights": "*fp32"}
TYPES |= dict.fromkeys(["slots", "tiles", "page_lists", "enters", "exits"], "*i32")

sizes = {}
for name, kernel in vars(kernels).items():
    if isinstance(kernel, triton.JITFunction):
        signature = {one: "constexpr" if one in CONSTANTS else TYPES.get(one, "*bf16") for one in kernel.arg_names}
        source = ASTSource(kernel, signature, {one: CONSTANTS[one] for one in signature if one in CONSTANTS})
        sizes[name] = len(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": 2}).asm["cubin"])
assert len(sizes) == 5
print(json.dumps(sizes))

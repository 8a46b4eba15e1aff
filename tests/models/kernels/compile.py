"""Builds every kernel for an A100 and an H100, which needs no GPU, and checks that it fits their shared memory."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from offrl.models.kernels import logits, slot_attention, span_attention

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
CONSTANTS = {"HEADS": 8, "SHARERS": 4, "COUNT": 5, "QUERIES": 32, "CAPPED": True, "SINKS": True}
CONSTANTS |= {"WIDTH": 128, "AT_ONCE": 32, "COUNTS_BANNED": False}
TYPES = {
    **dict.fromkeys(["normalisers", "along", "peaks", "masses"], "*fp32"),
    **dict.fromkeys(["starts", "ends", "positions", "offsets", "blocks", "shared_lengths"], "*i64"),
    **dict.fromkeys(["count", "window", "path_stride", "vocabulary", "width"], "i32"),
    **{"paths": "*i32", "allowed": "*i8", "scale": "fp32", "cap": "fp32"},
}
KERNELS = [
    (span_attention.forward_kernel, 64, {}),
    (span_attention.to_queries_kernel, 64, {}),
    (span_attention.to_keys_kernel, 64, {}),
    (slot_attention.slot_kernel, 64, {}),
    (logits.summarise_kernel, 0, {"blocks": "i32"}),
    (logits.softmax_kernel, 4096, {}),
]

for kernel, block, own_types in KERNELS:
    for size in (64, 128):
        given = CONSTANTS | {"BLOCK": block, "SIZE": size, "LANES": size}
        constants = {name: given[name] for name in kernel.arg_names if name.isupper()}
        types = TYPES | own_types | dict.fromkeys(constants, "constexpr")
        signature = {name: types.get(name, "*bf16") for name in kernel.arg_names}
        for capability, room in SHARED_BYTES.items():
            built = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32))
            assert built.asm["cubin"] and built.metadata.shared <= room
            print(kernel.__name__, size, capability, built.metadata.shared)

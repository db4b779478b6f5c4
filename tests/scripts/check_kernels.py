"""check_kernels.py interpret|card|compile. Triton's mode is fixed when it is imported, so each is a process.

`interpret` and `card` hold each kernel to its twin. The interpreter is silently wrong in bfloat16, and leaves it out.
`compile CAPABILITY...` builds real binaries, and prints the most shared memory that each kernel takes, as JSON.
"""

import json
import os
import sys
from dataclasses import replace

os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "interpret"))

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from alloclab.runtime.rounding import reference, triton_kernels
from alloclab.runtime.rounding.formats import KV_BITS, WEIGHT_FORMATS, Rounding, kv_roundings
from alloclab.runtime.rounding.rounded import Rounded

WEIGHTS = WEIGHT_FORMATS["int8"].rounding, Rounding(4, 8, 128), Rounding(4, None, 32), Rounding(4, 8)


def random_matrix(rounding, rows, columns, dtype):
    """Its rows lie apart, as those of KV do."""
    groups = columns // (rounding.group or columns)
    codes = torch.randint(256, (rows, columns * rounding.bits // 8 + 16), dtype=torch.uint8)[:, 16:]
    zeros = torch.randint(16, (rows, groups), dtype=torch.uint8) if rounding.zero is None else None
    return Rounded(rounding, reference, codes, ((1 + torch.rand(rows, groups)) / 2**rounding.bits).to(dtype), zeros)


def with_weights(kernels, rounding, rows, columns, dtype):
    torch.manual_seed(0)
    weight, x = random_matrix(rounding, rows, columns, dtype), (torch.randn(1, columns) / columns**0.5).to(dtype)
    bias, total = torch.randn(rows).to(dtype), torch.randn(1, rows).to(dtype)
    kernels.product(x, weight, bias, total)
    return kernels.product(x, weight, None, None), total, kernels.widen(weight, x.new_empty(rows, columns))


def with_kv(kernels, kv_format, tokens, heads, kv_heads, size, dtype):
    torch.manual_seed(0)
    stored, results = [torch.empty(tokens, row_bytes, dtype=torch.uint8) for row_bytes in (4096, 4160)], []
    for part, rounding in zip(stored, kv_roundings(kv_format, size), strict=True):
        code_bytes, scale_bytes, _ = rounding.row_bytes(kv_heads * size, dtype.itemsize)
        matrix = Rounded(rounding, kernels, part[:, :code_bytes], part[:, -scale_bytes:].view(dtype))
        numbers = torch.randn(tokens, 2, kv_heads * size).to(dtype)[:, 1]
        numbers[-1, :size] = 0
        matrix.assign(numbers)
        first = max(tokens - 3, 0)  # the interpreter is slow
        last_rows = matrix.rows(first, tokens)
        last_rows.codes.zero_()
        last_rows.scales.zero_()
        kernels.assign(last_rows, numbers[first:])
        results += [matrix, replace(last_rows, kernels=reference).widened()]
    return *kernels.attend(2 * torch.randn(1, heads, size).to(dtype), results[0], results[2]), *results[1::2]


def compare(tolerances):
    for dtype, tolerance in tolerances.items():
        cases = [(with_weights, rounding, 21, 1152) for rounding in WEIGHTS] + [(with_weights, WEIGHTS[0], 8, 88)]
        cases += [(with_kv, kv_format, 300, 8, 2, 128) for kv_format in KV_BITS]
        cases += [
            (with_kv, "k8v4", *shape) for shape in ((1, 9, 3, 64), (70, 2, 2, 8), (257, 20, 1, 96), (40, 6, 3, 256))
        ]
        cases += [(with_kv, "k4v4", 16500, 2, 1, 16)] if dtype == torch.float32 else []  # longer splits
        for work, *case in cases:
            found, expected = work(triton_kernels, *case, dtype), work(reference, *case, dtype)
            torch.testing.assert_close(
                found, expected, atol=tolerance, rtol=tolerance, msg=f"{case} {dtype}: {{}}".format
            )
    print("equal")


def compile_for(capability):
    target, shared_bytes = GPUTarget("cuda", capability, 32), {}
    backend = make_backend(target)

    def compile_only(kernel, _grid, *arguments, **keywords):
        """With the types and the alignments that a launch would find."""
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, signature, constants, attributes = kernel._pack_args(backend, keywords, *bind(*arguments, **keywords))
        built = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
        assert built.asm["cubin"]
        shared_bytes[kernel.__name__] = max(built.metadata.shared, shared_bytes.get(kernel.__name__, 0))

    triton_kernels._launch = compile_only
    half = torch.float16 if capability < 80 else torch.bfloat16
    for rounding in WEIGHTS[0], WEIGHTS[2]:
        with_weights(triton_kernels, rounding, 64, 4096, half)
    heads = (32, 8, 128), (8, 4, 256)  # Llama 3.1 8B's, and Gemma 3's
    for kv_format, shape, dtype in zip(
        ("k8v8", "k4v4", "k8v4"), (*heads, heads[1]), (half, half, torch.float32), strict=True
    ):
        with_kv(triton_kernels, kv_format, 300, *shape, dtype)
    return shared_bytes


match sys.argv[1:]:
    case ["interpret"]:
        compare({torch.float32: 2e-5, torch.float16: 4e-3})
    case ["card"]:
        torch.set_default_device("cuda")
        has_bfloat16 = torch.cuda.get_device_capability() >= (8, 0)
        compare({torch.float32: 1e-4, torch.float16: 4e-3} | ({torch.bfloat16: 4e-2} if has_bfloat16 else {}))
    case ["compile", *capabilities]:
        print(json.dumps({each: compile_for(int(each)) for each in capabilities}))

"""check_kernels.py interpret|card|compile. Triton's mode is fixed when it is imported, so each is a process.

`interpret` and `card` hold each kernel to its twin. The interpreter is silently wrong in bfloat16, and leaves it out.
`compile CAPABILITY...` builds real binaries, and prints as JSON each kernel's shared memory, spills and loop.
"""

import json
import os
import re
import subprocess
import sys
import tempfile

os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "interpret"))

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from alloclab.runtime.packing import Packing
from alloclab.runtime.rope import Angles
from alloclab.runtime.rounding import reference, triton_kernels, triton_kv, triton_layer
from alloclab.runtime.rounding.formats import KV_BITS, WEIGHT_FORMATS, Rounding, WeightFormat, kv_roundings
from alloclab.runtime.rounding.rounded import HeadNorms, Rounded

WEIGHTS = WEIGHT_FORMATS["int8"].rounding, Rounding(4, 8, 128), Rounding(4, None, 32), Rounding(4, 8), None


def random_matrix(rounding, rows, columns, dtype):
    """Its rows lie apart, as those of KV do."""
    if rounding is None:
        return torch.randn(rows, columns + 16).to(dtype)[:, 16:]
    groups = columns // (rounding.group or columns)
    codes = torch.randint(256, (rows, columns * rounding.bits // 8 + 16), dtype=torch.uint8)[:, 16:]
    zeros = torch.randint(16, (rows, groups), dtype=torch.uint8) if rounding.zero is None else None
    return Rounded(rounding, reference, codes, ((1 + torch.rand(rows, groups)) / 2**rounding.bits).to(dtype), zeros)


def with_weights(kernels, rounding, rows, columns, dtype):
    torch.manual_seed(0)
    weight, x = random_matrix(rounding, rows, columns, dtype), (torch.randn(1, columns) / columns**0.5).to(dtype)
    bias, total = torch.randn(rows).to(dtype), torch.randn(1, rows).to(dtype)
    kernels.product(x, weight, bias, total)
    widened = kernels.widen(weight, x.new_empty(rows, columns)) if rounding else weight
    return kernels.product(torch.cat((x, -x.flip(1))), weight), total, widened


def with_experts(kernels, rounding, dtype):
    torch.manual_seed(0)
    packing = Packing({"gate_up": (12, 256), "down": (8, 128)}, WeightFormat("any", rounding), dtype, reference)
    experts = [packing.views(row)["gate_up"] for row in torch.zeros(5, packing.nbytes, dtype=torch.uint8)]
    for expert in experts:
        (expert.assign if rounding else expert.copy_)(torch.randn(12, 256).to(dtype))
    x, chosen = (torch.randn(3, 256) / 16).to(dtype), torch.tensor([4, 0, 2])
    return [kernels.expert_product(each, experts, chosen) for each in (x, x[:1].expand(3, -1))]


def with_small_steps(kernels, size, activation, dtype):
    torch.manual_seed(0)
    plain, normed = torch.randn(2, 1, 7, size).to(dtype)
    phase = 100 * torch.rand(1, size // 2)
    angles = Angles.of(phase.cos().to(dtype), phase.sin().to(dtype))
    kernels.rotate(plain[:, :6], angles, None)
    kernels.rotate(normed[:, :6], angles, HeadNorms(4, *torch.rand(2, size).to(dtype), 0.1))
    return plain, normed, kernels.gated(torch.randn(2, 20 * size).to(dtype), activation)


def with_kv(kernels, kv_format, tokens, heads, kv_heads, size, dtype):
    torch.manual_seed(0)
    width, matrices = kv_heads * size, list(torch.empty(tokens, 2, kv_heads * size, dtype=dtype).unbind(1))
    for index, rounding in enumerate(kv_roundings(kv_format, size) if kv_format != "exact" else ()):
        part = torch.empty(tokens, 4096 + 64 * index, dtype=torch.uint8)
        code_bytes, scale_bytes, *_ = rounding.row_bytes(width, dtype.itemsize)
        matrices[index] = Rounded(rounding, reference, part[:, :code_bytes], part[:, -scale_bytes:].view(dtype))
    reference.store(*matrices, torch.randn(tokens, 2, width).to(dtype))
    new = torch.randn(3, 3, width).to(dtype)[:tokens, 1:]  # the interpreter is slow
    new[0, :, :size] = 0
    kernels.store(*matrices, new)
    kernels.store(*matrices, new[-1:], torch.randn(width).to(dtype), torch.tensor([2 * tokens - 1]))
    q = 2 * torch.randn(1, heads, size).to(dtype)
    # All rows, so few that some splits are empty, and a sliding layer that has gone round.
    positions = (None, torch.tensor([tokens // 20]), torch.tensor([3 * tokens]))[: 3 if tokens < 1000 else 1]
    attended = [kernels.attend(q, *matrices, position) for position in positions]
    return attended, [each.widened() if isinstance(each, Rounded) else each for each in matrices]


def compare(tolerances):
    for dtype, tolerance in tolerances.items():
        cases = [(with_weights, rounding, 21, 2176) for rounding in WEIGHTS] + [(with_weights, WEIGHTS[0], 8, 88)]
        cases += [(with_kv, kv_format, 300, 8, 2, 128) for kv_format in ("exact", *KV_BITS)]
        cases += [(with_experts, rounding) for rounding in WEIGHTS]
        cases += [(with_small_steps, 128, "silu"), (with_small_steps, 24, "gelu"), (with_kv, "exact", 70, 6, 2, 24)]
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


def dumped(binary, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def loop_instructions(sass):
    """From the target of the longest jump back, to that jump."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", sass)]
    jumps = [at - int(to[1], 16) for at, text in lines if (to := re.search(r"BRA.*0x([0-9a-f]+)", text))]
    return max(jumps, default=0) // 16 + 1


def compile_for(capability):
    target, taken = GPUTarget("cuda", capability, 32), {"shared": {}, "spilled": {}, "instructions": {}}
    backend = make_backend(target)

    def compile_only(kernel, _grid, *arguments, **keywords):
        """With the types and the alignments that a launch would find."""
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, signature, constants, attributes = kernel._pack_args(backend, keywords, *bind(*arguments, **keywords))
        built = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        if numbers := given.get("COLUMNS") == 4096 and "ADDS" in given and given["ROWS"] * given["WIDTH"]:
            name = f"product {given['BITS']}"
        elif numbers := given.get("SIZE") == 128 and "KEYS" in given and 2 * given["KEYS"] * 128:
            name = f"attend {given['K_BITS']}"
        if numbers:
            threads = 32 * built.metadata.num_warps
            taken["instructions"][name] = loop_instructions(dumped(built.asm["cubin"], "-sass")) * threads / numbers
        spilled = int(re.search(r"STACK:(\d+)", dumped(built.asm["cubin"], "-res-usage"))[1])
        spilled *= (
            arguments[0].itemsize == 2
        )  # rounded heads of 256 do spill in fp32, which nobody decodes in for speed
        for kind, size in (("shared", built.metadata.shared), ("spilled", spilled)):
            taken[kind][kernel.__name__] = max(size, taken[kind].get(kernel.__name__, 0))

    triton_kv.launch = triton_layer.launch = compile_only
    half = torch.float16 if capability < 80 else torch.bfloat16
    for rounding in WEIGHTS[0], WEIGHTS[2], None:
        with_weights(triton_kernels, rounding, 64, 4096, half)
    with_experts(triton_kernels, WEIGHTS[2], half)
    with_small_steps(triton_kernels, 128, "gelu", half)
    llama, gemma = (32, 8, 128), (8, 4, 256)
    for case in (
        ("k8v8", *llama, half),
        ("exact", *llama, half),
        ("k4v4", *gemma, half),
        ("k8v4", *gemma, torch.float32),
    ):
        with_kv(triton_kernels, case[0], 300, *case[1:])
    return taken


match sys.argv[1:]:
    case ["interpret"]:
        compare({torch.float32: 2e-5, torch.float16: 4e-3})
    case ["card"]:
        torch.set_default_device("cuda")
        has_bfloat16 = torch.cuda.get_device_capability() >= (8, 0)
        compare({torch.float32: 1e-4, torch.float16: 4e-3} | ({torch.bfloat16: 4e-2} if has_bfloat16 else {}))
    case ["compile", *capabilities]:
        print(json.dumps({each: compile_for(int(each)) for each in capabilities}))

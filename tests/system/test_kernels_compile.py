"""Triton compiles for a card that is not here. That finds what its interpreter lets pass."""

import os
import subprocess
import sys

PROGRAM = """
import torch, triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type
from commutator.engines.torch.attention import Span
from commutator.engines.torch.fused import attention, batch, pointwise
from commutator.engines.torch.model import Piece

def compile_instead(kernel, *arguments, grid, warmup, **options):
    pairs = list(zip(kernel.params, arguments, strict=True))
    signature = {one.name: "constexpr" if one.is_constexpr else mangle_type(value) for one, value in pairs}
    constants = {one.name: value for one, value in pairs if one.is_constexpr}
    even = lambda p, value: torch.is_tensor(value) or (type(value) is int and not p.is_constexpr and value % 16 == 0)
    aligned = {(n,): [["tt.divisibility", 16]] for n, pair in enumerate(pairs) if even(*pair)}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    print(kernel.__name__, compiled.metadata.shared)

JITFunction.run = compile_instead
zeros = lambda *shape: torch.zeros(shape, dtype=torch.bfloat16)
tile = attention.prefill_tile_tokens(4)
packed, shape = batch.pack([Piece(Span(0, 40, [0, 1, 2]), [0] * 40, True), Piece(Span(3, 4, [3]), [0], True)], 16, tile)
step, cache = batch.Batch.view(packed, shape, tile), zeros(2, 64, 8, 128)
angles, norms = torch.zeros(64, 128), zeros(256)
queries = pointwise.rotate_and_store(zeros(41, 48 * 128), cache, step.positions, step.slots, angles, norms, 1e-6)
attention.attend(queries, cache, 16, step.tile_sets, step.blocks, step.positions, 0.1, None)
odd = batch.Batch.view(*batch.pack([Piece(Span(0, 40, [0, 1, 2]), [0] * 40, True)], 16, 16), 16)
wide = torch.zeros(40, 14, 64), torch.zeros(2, 64, 2, 64)
attention.attend(*wide, 16, odd.tile_sets, odd.blocks, odd.positions, 1., 9)
pointwise.add_and_norm(zeros(41, 4096), zeros(41, 4096), 1.0, zeros(4096), 1e-6)
pointwise.gated(zeros(41, 24576))
pointwise.add_noise(torch.zeros(2, 151936), torch.tensor([1, -1]))
"""
H100_SHARED_BYTES = 227 << 10


def test_every_kernel_compiles_for_an_h100_in_qwen3_8bs_shape(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    sizes = [int(line.split()[1]) for line in done.stdout.splitlines()]
    assert len(sizes) == 8
    assert max(sizes) <= H100_SHARED_BYTES

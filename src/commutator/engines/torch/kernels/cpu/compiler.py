"""Compiles kernels for the CPU at hand with the LLVM that llvmlite ships, and keeps the machine code on disk."""

import inspect
import platform
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import llvmlite
from llvmlite import binding, ir
from torch import Tensor

from commutator.engines.torch.kernels.cpu.code import F32, I32, I64, Code, Operand, Value, Variable
from commutator.model.card import digest_of
from commutator.model.disk_cache import cached_folder

# Marks a kernel's argument as a float. The others are integers or addresses.
Real = Annotated[Value, "float32"]
_OBJECT_FILE = "kernel.o"
_LOCK = threading.Lock()


@dataclass(frozen=True)
class CpuTarget:
    cpu: str
    features: str
    # A vector register holds this many float32 values.
    lanes: int
    registers: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def row_counts(self) -> tuple[int, ...]:
        """A product is compiled for these numbers of rows. The largest fills the registers with two sums a row."""
        return (1, 2, 3, 4, 5, 6) if self.registers == 16 else (1, 2, 3, 4, 6, 8, 12)


@cache
def host() -> CpuTarget | None:
    """Returns None for a CPU that the kernels are not written for."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    cpu = binding.get_host_cpu_name()
    if platform.machine().lower() in ("aarch64", "arm64"):
        # Eight lanes take two of NEON's 32 registers.
        return CpuTarget(cpu, "", 8, 16)
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return None
    features = binding.get_host_cpu_features()
    if not all(features.get(name) for name in ("avx2", "fma", "f16c")):
        return None
    return CpuTarget(cpu, features.flatten(), *((16, 32) if features.get("avx512bw") else (8, 16)))


class Task(Code):
    """A kernel's work is cut into tasks. Each call of its function does one, and returns how many there are."""

    def __init__(self, module: Any, name: str, target: CpuTarget) -> None:
        super().__init__(module, name, 4)
        self.target, self.lanes = target, target.lanes
        # `scratch` is memory that only this thread uses.
        self.values, self.tokens, self._number, self.scratch = self.arguments
        self.count = Variable(self.value(0))

    @contextmanager
    def one_of(self, count: Operand) -> Iterator[Value]:
        """Declares how many tasks there are, and gives this one's number.

        The count must not depend on what other calls write, since a thread that lags behind asks for it later.
        """
        self.count.value = self.value(count)
        with self.when(self._number < count):
            yield self._number

    @contextmanager
    def each_row(self, rows: Value, rows_per_task: Operand) -> Iterator[Value]:
        with self.one_of(rows.ceil_div(rows_per_task)) as number:
            first = number * rows_per_task
            with self.loop(first, rows.min(first + rows_per_task)) as row:
                yield row

    def in_row_blocks(self, count: Value, most: int | None = None) -> Iterator[list[Value]]:
        """Cuts rows into even blocks that fit the registers. The caller's body is written once for each block size.

        A block with fewer rows than its size repeats its last one.
        """
        sizes = [size for size in self.target.row_counts if size <= (most or size)]
        blocks = count.ceil_div(sizes[-1])
        with self.loop(0, blocks) as block:
            first, end = count * block // blocks, count * (block + 1) // blocks
            for smaller, size in zip((0, *sizes), sizes, strict=False):
                with self.when((end - first > smaller) & (end - first <= size)):
                    yield [first + n if n <= smaller else (first + n).min(end - 1) for n in range(size)]


@dataclass(frozen=True)
class Kernel:
    address: int
    names: tuple[str, ...]

    def words(self, arguments: dict[str, Tensor | int | float | None]) -> list[int]:
        """Returns the kernel's address and then its arguments, as a program holds them."""
        assert len(arguments) == len(self.names)
        return [self.address, *(_word(arguments[name]) for name in self.names)]


def _word(argument: Tensor | int | float | None) -> int:
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return argument.data_ptr() if isinstance(argument, Tensor) else argument or 0


@cache
def compile_kernel(target: CpuTarget, write: Callable[..., None], *constants: Any) -> Kernel:
    """`write` takes a Task and the constants. Its keyword-only parameters are the arguments of each call."""
    key = f"{write.__module__}.{write.__name__}{constants}"
    address = compile_function(target, key, partial(write_kernel, target, write, constants))
    return Kernel(address, tuple(one.name for one in _parameters(write)))


def write_kernel(
    target: CpuTarget, write: Callable[..., None], constants: tuple[Any, ...], module: Any, name: str
) -> None:
    task, arguments = Task(module, name, target), {}
    for number, one in enumerate(_parameters(write)):
        word = task.load(task.values + 8 * number, I64)
        arguments[one.name] = word.to(I32).view(F32) if one.annotation is Real else word
    write(task, *constants, **arguments)
    task.finish(task.count.value)


def _parameters(write: Callable[..., None]) -> list[inspect.Parameter]:
    return [one for one in inspect.signature(write).parameters.values() if one.kind is one.KEYWORD_ONLY]


def compile_function(target: CpuTarget, key: str, write: Callable[[Any, str], None]) -> int:
    """`write` adds a function of the given name to a module. `key` must tell it from every other. Gives its address."""
    name = "commutator_" + digest_of(f"{_sources()} {llvmlite.__version__} {target} {key}".encode())[:32]

    def fill(folder: Path) -> None:
        module = ir.Module()
        write(module, name)
        content = machine_code(module, target)
        (folder / _OBJECT_FILE).write_bytes(digest_of(content).encode() + b"\n" + content)

    with _LOCK:
        folder = cached_folder(name, fill)
        if (content := _read_checked(folder)) is None:
            fill(folder)
            content = _read_checked(folder)
        linker = _linker()
        linker.add_object_file(binding.ObjectFileRef.from_data(content))
        linker.finalize_object()
        return int(linker.get_function_address(name))


def _read_checked(folder: Path) -> bytes | None:
    """A file that a crash or a cache cleaner damaged must never be run."""
    path = folder / _OBJECT_FILE
    digest, _, content = (path.read_bytes() if path.exists() else b"").partition(b"\n")
    return content if digest == digest_of(content).encode() else None


def machine_code(module: Any, target: CpuTarget, triple: str | None = None) -> bytes:
    module.triple = triple or binding.get_process_triple()
    machine = binding.Target.from_triple(module.triple).create_target_machine(
        target.cpu, target.features, opt=3, reloc="pic", codemodel="small", jit=True
    )
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    # The kernels are unrolled and vectorized as written. The standard passes would take longer and reorder their sums.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(parsed))


@cache
def _linker() -> Any:
    machine = binding.Target.from_default_triple().create_target_machine()
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


@cache
def _sources() -> str:
    """Any change to the code that kernels are made from gives them new names in the cache."""
    return digest_of(b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))))

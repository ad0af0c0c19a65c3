"""Writes LLVM functions with Python's operators.

A kernel is a Python function that runs once, when it is compiled. Arithmetic on a `Value` adds an instruction to the
compiled function, so a Python `for` unrolls, and `Code.loop` and `Code.when` give the loops and branches that remain.
Addresses are 64-bit integers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Union

from llvmlite import ir

Type = Any
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
Operand = Union["Value", int, float]


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


def _suffix(of: Type) -> str:
    return f"v{of.count}{_suffix(of.element)}" if isinstance(of, ir.VectorType) else str(of.intrinsic_name)


def _operator(for_integers: str, for_floats: str = "", *, swapped: bool = False) -> Callable[..., "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.code.alike(other, self) if swapped else self.code.alike(self, other)
        emit = getattr(self.code.builder, for_floats if left.is_float else for_integers)
        return Value(self.code, emit(left.ir, right.ir))

    return apply


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.code.alike(self, other)
        compare = self.code.builder.fcmp_ordered if left.is_float else self.code.builder.icmp_signed
        return Value(self.code, compare(symbol, left.ir, right.ir))

    return apply


class Value:
    """A value is a number or a vector in the compiled function. `//`, `%` and `>>` take integers as unsigned."""

    def __init__(self, code: "Code", value: Any) -> None:
        self.code, self.ir = code, value
        self.lanes: int = getattr(value.type, "count", 0)
        self.element: Type = value.type.element if self.lanes else value.type
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("This value is known only when the kernel runs. Use Code.when or Value.select.")

    def select(self, if_true: Operand, if_false: Operand) -> "Value":
        first, second = self.code.alike(if_true, if_false)
        return Value(self.code, self.code.builder.select(self.ir, first.ir, second.ir))

    def min(self, other: Operand) -> "Value":
        return (self < other).select(self, other)

    def max(self, other: Operand) -> "Value":
        return (self > other).select(self, other)

    def ceil_div(self, divisor: Operand) -> "Value":
        return (self + divisor - 1) // divisor

    def times_plus(self, factor: Operand, addend: Operand) -> "Value":
        """Multiplies and adds in one fused operation."""
        operands = self.code.alike(self, factor, addend)
        return operands[0].apply("fma", *operands[1:])

    def apply(self, intrinsic: str, *others: "Value") -> "Value":
        return self.code.call(f"llvm.{intrinsic}.{_suffix(self.ir.type)}", self.ir.type, self, *others)

    def in_register(self, constraint: str) -> "Value":
        """Has the value computed by this point. LLVM would reorder integer sums until they overflow the registers."""
        signature = ir.FunctionType(self.ir.type, [self.ir.type])
        return Value(self.code, self.code.builder.asm(signature, "", f"={constraint},0", [self.ir], side_effect=True))

    def to(self, element: Type) -> "Value":
        """Converts each number. Integers are taken as signed."""
        if element == self.element:
            return self
        if isinstance(element, ir.IntType):
            how = "fptosi" if self.is_float else "sext" if element.width > self.element.width else "trunc"
        else:
            how = "sitofp" if not self.is_float else "fpext" if element == F32 else "fptrunc"
        return Value(self.code, getattr(self.code.builder, how)(self.ir, self._shaped(element)))

    def view(self, element: Type, lanes: int | None = None) -> "Value":
        """Reads the same bits as another type."""
        target = vector(element, lanes) if lanes else self._shaped(element)
        return Value(self.code, self.code.builder.bitcast(self.ir, target))

    def repeated(self, lanes: int) -> "Value":
        single = self.code.builder.insert_element(vector(self.element, 1)(None), self.ir, I32(0))
        return Value(self.code, single).pick([0] * lanes)

    def pick(self, lanes: range | list[int], following: "Value | None" = None) -> "Value":
        """Makes a vector of these lanes. Those of `following` are numbered after this one's."""
        mask = vector(I32, len(lanes))(list(lanes))
        second = self if following is None else following
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, second.ir, mask))

    def __getitem__(self, lane: "Value | int") -> "Value":
        return Value(self.code, self.code.builder.extract_element(self.ir, self.code.value(lane).ir))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combines the lanes, always in the same order."""
        if self.lanes == 1:
            return self[0]
        half = self.lanes // 2
        paired = combine(self.pick(range(half)), self.pick(range(half, 2 * half))).reduce(combine)
        return combine(paired, self[self.lanes - 1]) if self.lanes % 2 else paired

    def sum(self) -> "Value":
        return self.reduce(lambda left, right: left + right)

    def _shaped(self, element: Type) -> Type:
        return vector(element, self.lanes) if self.lanes else element


class Variable:
    """Carries a value out of a branch, or from one round of a loop to the next."""

    def __init__(self, initial: Value) -> None:
        self._code, self._type = initial.code, initial.ir.type
        builder = self._code.builder
        with builder.goto_entry_block():
            self._place = builder.alloca(self._type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._place, typ=self._type))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.ir, self._place)


class Code:
    """Builds one function, whose arguments and result are 64-bit integers."""

    def __init__(self, module: Any, name: str, argument_count: int) -> None:
        function = ir.Function(module, ir.FunctionType(I64, [I64] * argument_count), name)
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self.arguments = [Value(self, argument) for argument in function.args]

    def finish(self, result: Operand) -> None:
        self.builder.ret(self.value(result).ir)

    def value(self, number: Operand, of: Type = None) -> Value:
        if isinstance(number, Value):
            return number
        of = of or (F32 if isinstance(number, float) else I64)
        return Value(self, of(number if isinstance(getattr(of, "element", of), ir.IntType) else float(number)))

    def zeros(self, lanes: int, element: Type = F32) -> Value:
        return self.value(0, vector(element, lanes))

    def counting(self, lanes: int) -> Value:
        """Makes a vector of 0, 1, 2 and so on, in 32 bits."""
        return Value(self, vector(I32, lanes)(list(range(lanes))))

    def alike(self, *operands: Operand) -> list[Value]:
        """Gives Python's numbers the type of the other operands, and repeats scalars to match vectors."""
        known = [one for one in operands if isinstance(one, Value)] or [self.value(operands[0])]
        widest = max(known, key=lambda one: one.lanes)
        values = [self.value(one, widest.ir.type) for one in operands]
        return [one.repeated(widest.lanes) if one.lanes < widest.lanes else one for one in values]

    def load(self, address: Value, element: Type = F32, lanes: int = 0) -> Value:
        of = vector(element, lanes) if lanes else element
        return Value(self, self.builder.load(self._pointer(address), align=1, typ=of))

    def load_int(self, address: Value, index: Operand = 0) -> Value:
        """Loads an element of an array of 32-bit integers."""
        return self.load(address + index * 4, I32).to(I64)

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.ir, self._pointer(address), align=1)

    def store_int(self, address: Value, index: Operand, value: Operand) -> None:
        self.store(address + index * 4, self.value(value).to(I32))

    def prefetch(self, address: Value) -> None:
        """Any address will do, since a prefetch never faults."""
        for_reading, keep_close, of_data = (self.value(number, I32) for number in (0, 3, 1))
        pointer = Value(self, self._pointer(address))
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, keep_close, of_data)

    def atomic_load(self, address: Value) -> Value:
        return Value(self, self.builder.load_atomic(self._pointer(address), "seq_cst", 8, typ=I64))

    def atomic_add(self, address: Value, amount: Operand) -> Value:
        """Returns what was there before."""
        return Value(self, self.builder.atomic_rmw("add", self._pointer(address), self.value(amount).ir, "seq_cst"))

    def call(self, name: str, result: Type, *arguments: Value) -> Value:
        module, signature = self.builder.module, ir.FunctionType(result, [one.ir.type for one in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self, self.builder.call(function, [one.ir for one in arguments]))

    def call_address(self, address: Value, *arguments: Value) -> Value:
        signature = ir.FunctionType(I64, [I64] * len(arguments))
        function = self.builder.inttoptr(address.ir, signature.as_pointer())
        return Value(self, self.builder.call(function, [one.ir for one in arguments]))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    @contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after).set_weights([100, 1])
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Operand, end: Operand, step: Operand = 1) -> Iterator[Value]:
        counter = Variable(self.value(start))
        with self.as_long_as(lambda: counter.value < end):
            yield (current := counter.value)
            counter.value = current + step

    def in_runs(self, length: int, lanes: int) -> Iterator[tuple[Value, int]]:
        """Gives each run's start and length. The caller's body is written once for full runs, and once for the rest."""
        full, rest = divmod(length, lanes)
        if full:
            with self.loop(0, full * lanes, lanes) as start:
                yield start, lanes
        if rest:
            yield self.value(full * lanes), rest

    def _pointer(self, address: Value) -> Any:
        return self.builder.inttoptr(address.ir, ir.PointerType())

"""Computes matrix products and embedding lookups on panels."""

from itertools import chain

import torch

from commutator.engines.torch.kernels.cpu.code import F32, I16, I32, I64, Value, Variable
from commutator.engines.torch.kernels.cpu.compiler import Task
from commutator.engines.torch.kernels.cpu.panels import BLOCK, read_codes, read_factors, read_floats, step_bytes
from commutator.engines.torch.weights import Format, Quantization

# Quantized weights meet inputs that are rounded to 16 bits. A block of those ends with its scale and its sum.
ROUNDED_BLOCK_BYTES = 2 * BLOCK + 8
# Weights are prefetched this far ahead, summed over a thread's streams of reads.
_PREFETCH_BYTES = 1024
# The number of rows decides how many panels are read at once. Few rows have too few sums to keep the multipliers
# busy, and a single stream of reads leaves the memory idle.
_STREAMS = {1: 4, 2: 2, 3: 2}
# This is half of the smallest second-level cache.
_TASK_BYTES = 256 << 10
_CACHE_LINE = 64
# Sums are indexed by row, panel and vector.
_Sums = list[list[list[Variable]]]


def multiply(
    task: Task,
    form: Format,
    *,
    inputs: Value,
    input_stride: Value,
    depth: Value,
    weights: Value,
    panel_bytes: Value,
    panels: Value,
    most_per_task: Value,
    bias: Value,
    outputs: Value,
    output_stride: Value,
    experts: Value,
    top_k: Value,
    groups: Value,
    order: Value,
    choices_per_input: Value,
) -> None:
    """A task takes a few panels through all the rows.

    `groups` has the number of experts that were chosen, and then for each its id and its range in `order`. Both are 0
    for a plain matrix.
    """
    routed, vector_bytes = groups.differs(0), 4 * task.lanes
    expert, first, end = (Variable(task.value(start)) for start in (0, 0, task.tokens))
    # Panels that several blocks of rows pass over must stay in the core's cache.
    cached = (task.value(_TASK_BYTES) // panel_bytes).max(1)
    panels_per_task = (task.tokens > max(_STREAMS)).select(cached.min(most_per_task), most_per_task)
    tasks_each = panels.ceil_div(panels_per_task)
    with task.one_of(experts.min(task.tokens * top_k) * tasks_each) as number:
        with task.when(routed):
            own = groups + 4 + number // tasks_each * 12
            expert.value, first.value, end.value = (task.load_int(own, field) for field in range(3))
            end.value = (number // tasks_each < task.load_int(groups)).select(end.value, first.value)
        first_panel = number % tasks_each * panels_per_task
        end_panel = panels.min(first_panel + panels_per_task)
        # Integer products pass through registers of their own, which leaves room for fewer rows.
        most_rows = task.target.registers // 4 if isinstance(form, Quantization) else None
        for block in task.in_row_blocks(end.value - first.value, most_rows):
            sources, targets = ([Variable(row) for row in block] for _ in range(2))
            with task.when(routed):
                for row, source, target in zip(block, sources, targets, strict=True):
                    target.value = task.load_int(order, first.value + row)
                    source.value = target.value // choices_per_input
            rows = [inputs + source.value * input_stride for source in sources]
            start = first_panel
            for count in sorted({_STREAMS.get(len(rows), 1), 1}, reverse=True):
                # Each of the streams reads its own run of panels, which lie end to end.
                run = (end_panel - start) // count
                with task.loop(start, start + run) as panel:
                    numbers = [panel + stream * run for stream in range(count)]
                    starts = [weights + (expert.value * panels + one) * panel_bytes for one in numbers]
                    offsets = [[(2 * one + half) * vector_bytes for half in (0, 1)] for one in numbers]
                    own_bias = bias + expert.value * panels * 2 * vector_bytes
                    biases = [[task.load(own_bias + offset, F32, task.lanes) for offset in two] for two in offsets]
                    sums = [[[Variable(one) for one in two] for two in biases] for _ in rows]
                    if isinstance(form, Quantization):
                        _add_quantized(task, form, rows, starts, depth, sums)
                    else:
                        _add_floats(task, form, rows, starts, depth, sums)
                    for target, totals in zip(targets, sums, strict=True):
                        for offset, total in zip(chain(*offsets), chain(*totals), strict=True):
                            task.store(outputs + target.value * output_stride + offset, total.value)
                start += run * count


def _add_floats(
    task: Task, form: torch.dtype, rows: list[Value], panels: list[Value], depth: Value, sums: _Sums
) -> None:
    size = step_bytes(form, task.lanes)

    def add(column: Value) -> None:
        for number, panel in enumerate(panels):
            weights = read_floats(task, form, panel + column * size)
            for row, own in zip(rows, sums, strict=True):
                value = task.load(row + column * 4)
                for weight, total in zip(weights, own[number], strict=True):
                    total.value = weight.times_plus(value, total.value)

    unrolled = 4
    with task.loop(0, depth - (unrolled - 1), unrolled) as column:
        for step in range(unrolled):
            for panel in panels:
                for line in range(-step * size % _CACHE_LINE, size, _CACHE_LINE):
                    task.prefetch(panel + (column + step) * size + line + _PREFETCH_BYTES // len(panels))
            add(column + step)
    with task.loop(depth - depth % unrolled, depth) as column:
        add(column)


def _add_quantized(
    task: Task, form: Quantization, rows: list[Value], panels: list[Value], depth: Value, sums: _Sums
) -> None:
    size, groups = step_bytes(form, task.lanes), BLOCK // form.group
    with task.loop(0, depth // BLOCK) as block_number:
        inputs = [row + block_number * ROUNDED_BLOCK_BYTES for row in rows]
        for number, panel in enumerate(panels):
            block = panel + block_number * size
            for line in range(0, size, _CACHE_LINE):
                task.prefetch(block + line + _PREFETCH_BYTES // len(panels))
            for group in range(groups):
                dots = [[task.zeros(task.lanes, I32)] * 2 for _ in rows]
                for pair in range(group * form.group // 2, (group + 1) * form.group // 2):
                    codes = [read_codes(task, form, block, half, pair) for half in (0, 1)]
                    for row, own in zip(inputs, dots, strict=True):
                        both = task.load(row + 4 * pair, I32).repeated(task.lanes).view(I16, 2 * task.lanes)
                        own[:] = [
                            _add_pair_products(task, dot, code, both) for dot, code in zip(own, codes, strict=True)
                        ]
                for half in (0, 1):
                    scales = read_factors(task, form, block, half, group)
                    for row, own, totals in zip(inputs, dots, sums, strict=True):
                        total = totals[number][half]
                        total.value = (own[half].to(F32) * task.load(row + 2 * BLOCK)).times_plus(scales, total.value)
                        if form.has_minimums:
                            minimums = 0 - read_factors(task, form, block, half, groups + group)
                            total.value = minimums.times_plus(task.load(row + 2 * BLOCK + 4), total.value)


def _add_pair_products(task: Task, total: Value, left: Value, right: Value) -> Value:
    """Multiplies 16-bit integers and adds each pair of products, which x86 does in one instruction."""
    if task.lanes == 16 and task.target.has("avx512bw"):
        return (total + task.call("llvm.x86.avx512.pmaddw.d.512", total.ir.type, left, right)).in_register("v")
    if task.lanes == 8 and task.target.has("avx2"):
        return (total + task.call("llvm.x86.avx2.pmadd.wd", total.ir.type, left, right)).in_register("x")
    products = left.to(I32) * right.to(I32)
    return total + products.pick(range(0, products.lanes, 2)) + products.pick(range(1, products.lanes, 2))


def round_inputs(
    task: Task,
    *,
    inputs: Value,
    input_stride: Value,
    depth: Value,
    rounded: Value,
    stride: Value,
    rows_per_token: Value,
) -> None:
    with task.each_row(task.tokens * rows_per_token, 4) as row, task.loop(0, depth // BLOCK) as number:
        values = task.load(inputs + row * input_stride + number * 4 * BLOCK, F32, BLOCK)
        scale = (values.apply("fabs").reduce(Value.max) / 32767).max(1e-30)
        block = rounded + row * stride + number * ROUNDED_BLOCK_BYTES
        task.store(block, (values * (1 / scale)).apply("rint").to(I32).to(I16))
        task.store(block + 2 * BLOCK, scale)
        task.store(block + 2 * BLOCK + 4, values.sum())


def look_up(
    task: Task, form: Format, *, ids: Value, weights: Value, panel_bytes: Value, depth: Value, outputs: Value
) -> None:
    """Copies rows out of a matrix, so that a table which is also the model's head is in memory once."""
    size = step_bytes(form, task.lanes)
    with task.each_row(task.tokens, 8) as row:
        wanted, target = task.load(ids + row * 8, I64), outputs + row * depth * 4
        panel, lane = weights + wanted // (2 * task.lanes) * panel_bytes, wanted % (2 * task.lanes)

        def own(halves: list[Value], index: Value) -> Value:
            return halves[0].pick(range(2 * halves[0].lanes), halves[1])[index]

        if not isinstance(form, Quantization):
            with task.loop(0, depth) as column:
                task.store(target + column * 4, own(read_floats(task, form, panel + column * size), lane))
            return
        groups = BLOCK // form.group
        with task.loop(0, depth // BLOCK) as number:
            block = panel + number * size
            scales, *minimums = (
                [
                    own([read_factors(task, form, block, half, first + n) for half in (0, 1)], lane)
                    for n in range(groups)
                ]
                for first in range(0, groups * (1 + form.has_minimums), groups)
            )
            for pair in range(BLOCK // 2):
                codes = [read_codes(task, form, block, half, pair).view(I32, task.lanes) for half in (0, 1)]
                values = own(codes, lane).view(I16, 2).to(F32) * scales[2 * pair // form.group]
                for minimum in minimums:
                    values -= minimum[2 * pair // form.group]
                task.store(target + (number * BLOCK + 2 * pair) * 4, values)

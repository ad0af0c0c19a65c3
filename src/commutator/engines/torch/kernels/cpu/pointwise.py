"""Computes the steps between matrix products: norms, activations, the choice of experts and the draw of a token."""

import math

from commutator.engines.torch.kernels import noise
from commutator.engines.torch.kernels.cpu.code import F32, I32, I64, Value, Variable
from commutator.engines.torch.kernels.cpu.compiler import Real, Task
from commutator.engines.torch.kernels.cpu.functions import exp, log, minus_log_of_rest, normal_cdf, sigmoid
from commutator.engines.torch.layers import Activation

# A task has about this many values, so that it takes far longer than claiming it does.
_TASK_VALUES = 4096


def _rows_per_task(width: int) -> int:
    return max(1, _TASK_VALUES // width)


def add_and_norm(
    task: Task,
    width: int,
    norm_width: int,
    centered: bool,
    *,
    hidden: Value,
    hidden_stride: Value,
    change: Value,
    change_stride: Value,
    scale: Real,
    weight: Value,
    bias: Value,
    epsilon: Real,
    outputs: Value,
    output_stride: Value,
) -> None:
    """`change`, `weight` and `bias` are 0 where there is none."""
    run = 4 * task.lanes

    def mean(start: Value, center: Value, *, squared: bool) -> Value:
        totals = {lanes: Variable(task.zeros(lanes)) for lanes in (run, norm_width % run) if lanes}
        for column, lanes in task.in_runs(norm_width, run):
            values = task.load(start + column * 4, F32, lanes) - center
            totals[lanes].value = values.times_plus(values if squared else 1.0, totals[lanes].value)
        return sum((total.value.sum() for total in totals.values()), task.value(0.0)) / norm_width

    with task.each_row(task.tokens, _rows_per_task(width)) as row:
        own = hidden + row * hidden_stride
        with task.when(change.differs(0)):
            for column, lanes in task.in_runs(width, run):
                added = task.load(change + row * change_stride + column * 4, F32, lanes)
                task.store(own + column * 4, added.times_plus(scale, task.load(own + column * 4, F32, lanes)))
        with task.when(weight.differs(0)), task.loop(0, 4 * width, 4 * norm_width) as offset:
            center = mean(own + offset, task.value(0.0), squared=False) if centered else task.value(0.0)
            factor = 1 / (mean(own + offset, center, squared=True) + epsilon).apply("sqrt")
            for column, lanes in task.in_runs(norm_width, run):
                values = (task.load(own + offset + column * 4, F32, lanes) - center) * factor
                normed = Variable(values * task.load(weight + column * 4, F32, lanes))
                with task.when(bias.differs(0)):
                    normed.value += task.load(bias + column * 4, F32, lanes)
                task.store(outputs + row * output_stride + offset + column * 4, normed.value)


def activate(
    task: Task,
    activation: Activation,
    width: int,
    *,
    inputs: Value,
    input_stride: Value,
    outputs: Value,
    output_stride: Value,
    rows_per_token: Value,
) -> None:
    with task.each_row(task.tokens * rows_per_token, _rows_per_task(width)) as row:
        for column, lanes in task.in_runs(width, 2 * task.lanes):
            place = inputs + row * input_stride + column * 4
            values = _activated(task.load(place, F32, lanes), activation)
            if activation.gated:
                up, limit = task.load(place + 4 * width, F32, lanes), activation.limit
                values *= up.max(-limit).min(limit) + 1 if activation.function == "clamped_swiglu" else up
            task.store(outputs + row * output_stride + column * 4, values)


def _activated(x: Value, activation: Activation) -> Value:
    match activation.function:
        case "silu":
            return x * sigmoid(x)
        case "gelu":
            return x * normal_cdf(x)
        case "gelu_tanh":
            return x * sigmoid(math.sqrt(8 / math.pi) * x * (x * x).times_plus(0.044715, 1.0))
        case "quick_gelu":
            return x * sigmoid(1.702 * x)
        case "relu":
            return x.max(0.0)
        case "relu2":
            return x.max(0.0) * x
        case "clamped_swiglu":
            return x.min(activation.limit) * sigmoid(activation.alpha * x.min(activation.limit))


def route(
    task: Task,
    experts: int,
    top_k: int,
    normalizes: bool,
    *,
    scores: Value,
    stride: Value,
    weights: Value,
    chosen: Value,
    order: Value,
    groups: Value,
) -> None:
    """Chooses each token's experts, and sorts the choices by expert as `multiply` wants them. It spoils `scores`."""
    counts = task.scratch
    with task.one_of(1):
        with task.loop(0, experts) as expert:
            task.store_int(counts, expert, 0)
        with task.loop(0, task.tokens) as token:
            own = scores + token * stride
            row = task.load(own, F32, experts)
            shares = exp(row - row.reduce(Value.max))
            task.store(own, shares)
            total = Variable(task.value(0.0) if normalizes else shares.sum())
            with task.loop(token * top_k, (token + 1) * top_k) as choice:
                best, best_share = Variable(task.value(0)), Variable(task.value(-1.0))
                with (
                    task.loop(0, experts) as expert,
                    task.when((share := task.load(own + expert * 4)) > best_share.value),
                ):
                    best.value, best_share.value = expert, share
                task.store(own + best.value * 4, task.value(-1.0))
                task.store(weights + choice * 4, best_share.value)
                task.store_int(chosen, choice, best.value)
                task.store_int(counts, best.value, task.load_int(counts, best.value) + 1)
                if normalizes:
                    total.value += best_share.value
            own_weights = weights + token * top_k * 4
            task.store(own_weights, task.load(own_weights, F32, top_k) / total.value)
        used, start = Variable(task.value(0)), Variable(task.value(0))
        with task.loop(0, experts) as expert, task.when((count := task.load_int(counts, expert)) > 0):
            for field, value in enumerate((expert, start.value, start.value + count), 1):
                task.store_int(groups, 3 * used.value + field, value)
            task.store_int(counts, expert, start.value)
            used.value, start.value = used.value + 1, start.value + count
        task.store_int(groups, 0, used.value)
        with task.loop(0, task.tokens * top_k) as choice:
            expert = task.load_int(chosen, choice)
            place = task.load_int(counts, expert)
            task.store_int(order, place, choice)
            task.store_int(counts, expert, place + 1)


def combine(
    task: Task,
    width: int,
    top_k: int,
    *,
    inputs: Value,
    input_stride: Value,
    weights: Value,
    outputs: Value,
    output_stride: Value,
) -> None:
    with task.each_row(task.tokens, _rows_per_task(width * top_k)) as token:
        for column, lanes in task.in_runs(width, 2 * task.lanes):
            total = task.zeros(lanes)
            for choice in (token * top_k + number for number in range(top_k)):
                values = task.load(inputs + choice * input_stride + column * 4, F32, lanes)
                total = values.times_plus(task.load(weights + choice * 4), total)
            task.store(outputs + token * output_stride + column * 4, total)


def draw(task: Task, width: int, *, scores: Value, stride: Value, seeds: Value, token_ids: Value) -> None:
    lanes = min(width, 2 * task.lanes)
    with task.each_row(task.tokens, 1) as row:
        seed = task.load(seeds + row * 8, I64)
        best, best_ids = Variable(task.zeros(lanes) - math.inf), Variable(task.zeros(lanes, I32))
        with task.loop(0, width, lanes) as start:
            # The last run overlaps the one before it.
            first = start.min(width - lanes)
            ids = task.counting(lanes) + first.to(I32)
            values = Variable(task.load(scores + row * stride + first * 4, F32, lanes))
            with task.when(seed >= 0):
                values.value += _gumbel(seed, ids)
            best_ids.value = (values.value > best.value).select(ids, best_ids.value)
            best.value = values.value.max(best.value)
        winners = (best.value < best.value.reduce(Value.max)).select(width - 1, best_ids.value)
        task.store(token_ids + row * 8, winners.reduce(Value.min).to(I64))


def _gumbel(seed: Value, ids: Value) -> Value:
    bits = ids
    for half in (seed, seed >> 32):
        bits ^= half.to(I32)
        for shift, factor in noise.MIX:
            bits = (bits ^ bits >> shift) * factor
    unsigned = (bits >> 16).to(F32).times_plus(65536.0, (bits & 0xFFFF).to(F32))
    return 0 - log(minus_log_of_rest(((unsigned + 0.5) * 2**-32).min(noise.BELOW_ONE)))

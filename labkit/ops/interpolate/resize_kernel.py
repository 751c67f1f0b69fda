"""One kernel for every mode, rank and layout, forward and transposed.

A program owns some columns of the result, and walks down a strip of rows. Across a row and through
the depth it gathers, with weights that it works out once. Down the rows it slides a window in
registers, so that bicubic at 2× needs two loads for each output instead of sixteen.

An axis is the tuple (inputs, outputs, step, 1 / step, centre, shift) of the forward resize. Both
directions place an output by `_locate` alone, which makes one the exact transpose of the other.
"""

import triton
import triton.language as tl

_PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; mov.b32 $0, 0;")  # a bad address does no harm


@triton.jit
def _locate(output: tl.tensor, axis: tl.tuple) -> tl.tuple:
    """The input at or before an output, and how far past it the output lies."""
    at = tl.fma(output.to(axis[2].dtype) + axis[4], axis[2], -axis[5])
    base = tl.floor(at)
    return tl.minimum(base.to(output.dtype), axis[0] - 1), (at - base).to(tl.float32)


@triton.jit
def _weights(t: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    if TAPS == 4:  # Keys' cubic, with a = -3/4
        u = 1 - t
        near, far = (1.25 * t - 2.25) * t * t + 1, (1.25 * u - 2.25) * u * u + 1
        weights = (-0.75 * t * u * u, near, far, -0.75 * u * t * t)
    else:
        weights = (1 - t, t)
    return weights


@triton.jit
def _first_output(base: tl.tensor, axis: tl.tuple, SEARCH: tl.constexpr) -> tl.tensor:
    """The first output that lies at or past input `base`. Rounding can put it a little to either
    side of where the inverse says, so it is then searched for."""
    guess = (base.to(axis[2].dtype) + axis[5]) * axis[3] - axis[4]
    limit = axis[1].to(guess.dtype) + 2**SEARCH
    output = tl.ceil(tl.minimum(guess, limit)).to(base.dtype) - 2 ** (SEARCH - 1)
    for bit in tl.static_range(SEARCH - 1, -1, -1):
        output += tl.where(_locate(output + (2**bit - 1), axis)[0] < base, 2**bit, 0)
    output = tl.minimum(tl.maximum(output, 0), axis[1])
    return tl.where(base < axis[0], output, axis[1])


@triton.jit
def _span(
    index: tl.tensor, axis: tl.tuple, TAPS: tl.constexpr, TRANSPOSED: tl.constexpr,
    SEARCH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The source indices that a result index draws on: from, and up to."""
    LEAD: tl.constexpr = (TAPS - 1) // 2
    if TRANSPOSED:
        low = tl.where(index > 0, _first_output(index - TAPS // 2, axis, SEARCH), 0)
        high = _first_output(index + LEAD + 1, axis, SEARCH)
    else:
        base = _locate(index, axis)[0]
        low, high = tl.maximum(base - LEAD, 0), tl.minimum(base - LEAD + TAPS, axis[0])
    return low, high


@triton.jit
def _entry(
    index: tl.tensor,
    source: tl.tensor,
    axis: tl.tuple,
    TAPS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """The weight of a source index in a result index. Taps past a border fall on it."""
    if TRANSPOSED:
        index, source = source, index
    base, t = _locate(index, axis)
    weights, entry = _weights(t, TAPS), 0.0
    for tap in tl.static_range(TAPS):
        lands = tl.minimum(tl.maximum(base + (tap - (TAPS - 1) // 2), 0), axis[0] - 1)
        entry += tl.where(lands == source, weights[tap], 0.0)
    return entry


@triton.jit
def _window(
    index: tl.tensor, span: tl.tuple, axis: tl.tuple, SLOTS: tl.constexpr, TAPS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Neighbouring source indices that cover a span, and all exist: so loads need no masks, and
    share one address. Gives the first, and for each its weight and whether it is in the span."""
    start = tl.minimum(span[0], axis[1 if TRANSPOSED else 0] - SLOTS)
    weights, used = (), ()
    for slot in tl.static_range(SLOTS):
        used += ((span[0] <= start + slot) & (start + slot < span[1]),)
        if TAPS > 1:
            weights += (_entry(index, start + slot, axis, TAPS, TRANSPOSED),)
    return start, weights, used


@triton.jit
def _add(
    total: tl.tensor, value: tl.tensor, window: tl.tuple, slot: tl.constexpr, TAPS: tl.constexpr
) -> tl.tensor:
    if TAPS > 1:
        value = value * window[1][slot]
    # Not a weight of zero, which would spread a NaN to results that it has no part in.
    return tl.where(window[2][slot], total + value, total)


@triton.jit
def _gather(
    row: tl.tensor, columns: tl.tuple, SLOTS_D: tl.constexpr, SLOTS_W: tl.constexpr,
    TAPS: tl.constexpr, AHEAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One source row, resized across and through the depth. `columns` is the source's strides, and
    a window for each of the two. An image has no SLOTS_D."""
    strides, through, across = columns
    total = tl.zeros(row.shape, tl.float32)
    for layer in tl.static_range(SLOTS_D if SLOTS_D else 1):
        line = tl.zeros(row.shape, tl.float32)
        for slot in tl.static_range(SLOTS_W):
            value = tl.load(row + layer * strides[0] + slot * strides[2]).to(tl.float32)
            if AHEAD and slot == 0:
                # `value` is never read. As an operand, it gives this the layout of the load.
                later = (row + (layer * strides[0] + AHEAD * strides[1])).to(tl.int64)
                tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [later, value], tl.int32, False, 1)
            line = _add(line, value, across, slot, TAPS)
        total = _add(total, line, through, layer, TAPS) if SLOTS_D else line
    return total


@triton.jit
def _gather_long(
    row: tl.tensor, columns: tl.tuple, DEEP: tl.constexpr, TAPS: tl.constexpr
) -> tl.tensor:
    """As `_gather`, for the transpose of a large scale, whose weights would not fit in registers.
    In place of each window come an index, its span, the longest span, and the axis."""
    strides, through, across = columns
    total = tl.zeros(row.shape, tl.float32)
    for layer in range(through[2]):
        d = through[1][0] + layer
        line = tl.zeros(row.shape, tl.float32)
        for slot in tl.range(across[2], loop_unroll_factor=4):
            w = across[1][0] + slot
            inside = w < across[1][1]
            if DEEP:
                inside &= d < through[1][1]
            value = tl.load(row + (layer * strides[0] + slot * strides[2]), inside, 0.0)
            value = value.to(tl.float32)
            line += value * _entry(across[0], w, across[3], TAPS, True) if TAPS > 1 else value
        if DEEP and TAPS > 1:
            line *= _entry(through[0], d, through[3], TAPS, True)
        total += line
    return total


@triton.jit
def _axis(
    inputs: tl.tensor, outputs: tl.tensor, step: tl.tensor, inverse: tl.tensor, centre: tl.tensor,
    shift: tl.tensor, INDEX: tl.constexpr, FP64: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    reals = ()
    for place in tl.static_range(4):
        value = (step, inverse, centre, shift)[place]
        if FP64:  # Triton takes every float as fp32, so a double comes as its bits
            reals += (tl.cast(value, tl.int64).to(tl.float64, bitcast=True),)
        else:
            reals += (tl.cast(value, tl.float32),)
    return (tl.cast(inputs, INDEX), tl.cast(outputs, INDEX)) + reals


# No number is specialized, so a new size compiles nothing. Nor is `source`: AMD's compiler rewrites
# a pointer that it knows to be short, in a time exponential in the additions to it.
@triton.jit(do_not_specialize=[0, *range(2, 22)])
def _resize_kernel(
    source: tl.tensor, result: tl.tensor, groups: tl.tensor, parts: tl.tensor, rows: tl.tensor,
    strips_first: tl.tensor, in_d: tl.tensor, in_h: tl.tensor, in_w: tl.tensor, out_d: tl.tensor,
    out_h: tl.tensor, out_w: tl.tensor, slots_d: tl.tensor, slots_w: tl.tensor, step_d: tl.tensor,
    step_h: tl.tensor, step_w: tl.tensor, inverse_d: tl.tensor, inverse_h: tl.tensor,
    inverse_w: tl.tensor, centre: tl.tensor, shift: tl.tensor, TAPS: tl.constexpr,
    RANK: tl.constexpr, TRANSPOSED: tl.constexpr, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr,
    PLANES: tl.constexpr, RUN: tl.constexpr, SLOTS_D: tl.constexpr, SLOTS_W: tl.constexpr,
    AHEAD: tl.constexpr, WIDE: tl.constexpr, FP64: tl.constexpr, SEARCH: tl.constexpr,
) -> None:  # fmt: skip
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    if RANK < 3:
        in_d, out_d = 1, 1
    depth = _axis(in_d, out_d, step_d, inverse_d, centre, shift, INDEX, FP64)
    height = _axis(in_h, out_h, step_h, inverse_h, centre, shift, INDEX, FP64)
    width = _axis(in_w, out_w, step_w, inverse_w, centre, shift, INDEX, FP64)
    FROM: tl.constexpr = 1 if TRANSPOSED else 0
    from_d, from_h, from_w = depth[FROM], height[FROM], width[FROM]
    # RUN divides the width. Said this way, the compiler knows it, and widens the stores.
    to_d, to_h, to_w = depth[1 - FROM], height[1 - FROM], width[1 - FROM] // RUN * RUN

    # Columns are counted on through depth and planes, so that a narrow image idles no thread.
    tile = tl.where(strips_first != 0, tl.program_id(1), tl.program_id(0)).to(INDEX)
    strip = tl.where(strips_first != 0, tl.program_id(0), tl.program_id(1)).to(INDEX)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    plane = tl.arange(0, PLANES)[None, :]
    if LAYOUT == "last":
        plane += column % parts * PLANES
        column //= parts
    w, d, group = column % to_w, column // to_w % to_d, column // to_w // to_d
    inside, group = group < groups, tl.minimum(group, groups - 1)
    w_step = 1 if LAYOUT == "first" else parts.to(INDEX) * PLANES
    row_step, result_step = from_w * w_step, to_w * w_step
    if LAYOUT == "last":
        source += group * from_d * from_h * row_step + plane
        result += (group * to_d + d) * to_h * result_step + w * w_step + plane
    elif LAYOUT == "first":
        plane += group * PLANES
        source += plane * (from_d * from_h * from_w)
        result += (plane * to_d + d) * (to_h * to_w) + w
    else:
        plane += group * PLANES
        source += plane
        result += plane * to_w + w
    strides = (from_h * row_step, row_step, w_step)

    span_w = _span(w, width, TAPS, TRANSPOSED, SEARCH)
    span_d = _span(d, depth, TAPS, TRANSPOSED, SEARCH) if RANK == 3 else (0, 1)
    if SLOTS_W:
        across = _window(w, span_w, width, SLOTS_W, TAPS, TRANSPOSED)
        through = _window(d, span_d, depth, SLOTS_D, TAPS, TRANSPOSED) if RANK == 3 else (0,)
        source += through[0] * strides[0] + across[0] * w_step
    else:
        across, through = (w, span_w, slots_w, width), (d, span_d, slots_d, depth)
        source += span_d[0] * strides[0] + span_w[0] * w_step
    columns = (strides, through, across)

    # Threads go along the dimension that Triton takes for the more contiguous, and its versions
    # break a tie differently. With no alignment claimed, this hint widens no access.
    if LAYOUT == "first":
        source = tl.max_contiguous(source, [2, 1])
    else:  # the caller aligns it
        ITEM: tl.constexpr = source.dtype.element_ty.primitive_bitwidth // 8
        source = tl.multiple_of(source, [ITEM, min(16, PLANES * ITEM)])
    if LAYOUT != "last" and RUN == 1:
        result = tl.max_contiguous(result, [2, 1])

    top = strip * rows
    bottom = tl.minimum(top + rows, to_h)
    LEAD: tl.constexpr = (TAPS - 1) // 2
    zeros = tl.zeros(source.shape, tl.float32)
    held = (zeros,) * TAPS
    if RANK == 1:  # its rows are other signals, which share the weights
        for h in range(top, bottom):
            row = source + h * row_step
            if TAPS == 1 and not TRANSPOSED:
                value = tl.load(row)
            elif SLOTS_W:
                value = _gather(row, columns, SLOTS_D, SLOTS_W, TAPS, AHEAD)
            else:
                value = _gather_long(row, columns, False, TAPS)
            tl.store(result + h * result_step, value, inside)
    elif TRANSPOSED:  # `held` has the sums so far of row h and the next ones
        output = tl.where(top > 0, _first_output(top - TAPS // 2, height, SEARCH), 0)
        base, t = _locate(output, height)
        for h in range(top - (TAPS - 1), bottom):
            while (base <= h + LEAD) & (output < from_h):
                row = source + output * row_step
                if SLOTS_W:
                    value = _gather(row, columns, SLOTS_D, SLOTS_W, TAPS, AHEAD)
                else:
                    value = _gather_long(row, columns, RANK == 3, TAPS)
                weights, sums = _weights(t, TAPS), ()
                for tap in tl.static_range(TAPS):
                    sums += (held[tap] + (value * weights[tap] if TAPS > 1 else value),)
                held, output = sums, output + 1
                base, t = _locate(output, height)
            done, held = held[0], held[1:] + (zeros,)
            if TAPS > 1:  # rows past a border belong to it
                if h < 0:
                    held = (held[0] + done,) + held[1:]
                if h == to_h - 1:
                    for tap in tl.static_range(TAPS - 1):
                        done += held[tap]
            if h >= top:
                tl.store(result + h * result_step, done, inside)
    elif TAPS == 1:
        value, loaded = zeros.to(source.dtype.element_ty), tl.full((), -1, INDEX)
        for h in range(top, bottom):
            base = _locate(tl.cast(h, INDEX), height)[0]
            if base != loaded:
                value, loaded = tl.load(source + base * row_step), base
            tl.store(result + h * result_step, value, inside)
    else:  # `held` has the source rows just before `loaded`, resized across
        loaded = tl.full((), -TAPS, INDEX)
        for h in range(top, bottom):
            base, t = _locate(tl.cast(h, INDEX), height)
            loaded = tl.maximum(loaded, base - LEAD)
            # Not a `for`: Triton 3.6 forgets a carried value that only bounds an inner range.
            while loaded < base - LEAD + TAPS:
                row = source + tl.minimum(tl.maximum(loaded, 0), from_h - 1) * row_step
                held = held[1:] + (_gather(row, columns, SLOTS_D, SLOTS_W, TAPS, AHEAD),)
                loaded += 1
            weights = _weights(t, TAPS)
            value = held[0] * weights[0]
            for tap in tl.static_range(1, TAPS):
                value += held[tap] * weights[tap]
            tl.store(result + h * result_step, value, inside)

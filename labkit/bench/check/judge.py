"""Whether one call's result agrees with the reference's, and if not, how and where it differs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from labkit.bench.check.distance import (
    ELEMENT_FACTOR,
    TOLERANCES,
    distance,
    extent,
    is_inexact,
    sensitivity,
)
from labkit.bench.check.outputs import OUTPUT, CallResult, ResultPart
from labkit.bench.check.state import is_identical
from labkit.errors import InputError, one_line

NOTHING = "there is nothing to compare: it returns no data and changes no argument"
CONSTANT = "the reference proves nothing: all that it gives is zero, NaN or infinite"
_NOISY = "the reference proves nothing: all that it gives is rounding noise"
# A part that moves by this share when the inputs move by one rounding is all noise, as is the
# gradient of a bias before a norm. A variant's own noise may be this many times as large.
_NOISE_SHARE, _NOISE_ROOM = 0.25, 10


class Finding(NamedTuple):
    wrong: str = ""  # how it differs
    unchecked: str = ""  # why a part of it could not be compared
    unproven: str = ""  # why its agreement, on this data, means nothing
    error: float = 0.0


class _Mismatch(Exception):
    pass


class _Pair(NamedTuple):
    name: str
    got: Any
    want: Any
    before: Tensor | None = None


class Noise(NamedTuple):
    """How one part of the reference's result moves when the inputs move by one rounding."""

    whole: float = 0.0
    by_place: Tensor | None = None


class ReferenceTraits(NamedTuple):
    """Of the reference. Each costs a call, so they are asked for only to excuse a difference."""

    noise: Callable[[], Mapping[str, Noise]] = dict  # by the part's name
    reads: Callable[[str], bool] = lambda name: True  # whether it uses that argument's contents


def judge(
    got: CallResult,
    want: CallResult,
    tolerance: float | None,
    traits: ReferenceTraits | None = None,
) -> Finding:
    traits = traits or ReferenceTraits()
    try:
        changes, unchecked = _changes(got, want, traits)
        pairs = [*_outputs(got, want), *changes]
    except _Mismatch as difference:
        return Finding(str(difference))
    largest, proofs, unproven = 0.0, 0, NOTHING
    for pair in pairs:
        if isinstance(pair.got, Tensor) and isinstance(pair.want, Tensor):
            error, wrong = _numbers(pair, tolerance)
            moved, by_place = traits.noise().get(pair.name, Noise()) if wrong else Noise()
            if by_place is not None:
                error, wrong = _numbers(pair, tolerance, by_place)
            # Only by default: a tolerance that a user has set is the last word.
            is_noise = moved >= _NOISE_SHARE and error <= _NOISE_ROOM * moved
            if wrong and is_noise and tolerance is None:
                unproven = _NOISY
                continue
            if wrong:
                return Finding(wrong, error=error)
            largest = max(largest, error)
            if pair.want.numel():
                proofs, unproven = proofs + _is_telling(pair.want), CONSTANT
        elif pair.want is not None and type(pair.want).__eq__ is object.__eq__:
            if pair.got is not pair.want:
                kind = type(pair.want).__name__
                unchecked = f"a {kind} cannot be compared: return tensors, arrays or numbers"
        elif _are_equal(pair.got, pair.want):
            proofs += pair.want is not None
        else:
            return Finding(f"{pair.name} differs from the reference's")
    return Finding("", unchecked, "" if proofs else unproven, largest)


def judge_by(
    check: Callable[[Any, Any], object],
    got: CallResult,
    want: CallResult,
    traits: ReferenceTraits | None = None,
) -> Finding:
    """A user's function judges the whole output, and then each gradient and changed argument."""
    try:
        pairs, unchecked = _changes(got, want, traits or ReferenceTraits())
    except _Mismatch as difference:
        return Finding(str(difference))
    pairs = [pair for pair in pairs if isinstance(pair.want, Tensor)]
    if got.whole_output is not None or want.whole_output is not None:
        pairs.insert(0, _Pair(OUTPUT, got.whole_output, want.whole_output))
    for pair in pairs:
        try:
            answer: Any = check(pair.got, pair.want)
        except AssertionError as error:
            return Finding(f"the check refused {pair.name}: {one_line(error)}")
        if answer is not None:
            if (answer := torch.as_tensor(answer)).dtype != torch.bool:
                raise InputError("a check gives True or False, or raises AssertionError")
            if not answer.all():
                return Finding(f"the check refused {pair.name}")
    return Finding("", unchecked, "" if pairs else NOTHING, float("nan"))


def noise_of(nudged: CallResult, want: CallResult) -> dict[str, Noise]:
    others, found = nudged.outputs | nudged.changes, {}
    for name, part in (want.outputs | want.changes).items():
        value, other = part.value, _tensor(others[name].value) if name in others else None
        is_floating = isinstance(value, Tensor) and is_inexact(value) and value.numel()
        if is_floating and other is not None and other.shape == value.shape:
            operands = other, value, _tensor(part.before)
            found[name] = Noise(distance(*operands).whole, sensitivity(*operands))
    return found


def _outputs(got: CallResult, want: CallResult) -> Iterator[_Pair]:
    if got.outputs.keys() != want.outputs.keys():
        raise _Mismatch("its output has other parts than the reference's")
    for name, part in want.outputs.items():
        mine = got.outputs[name]
        # Where either works in place, the output is an update of that argument.
        before = mine.before if part.before is None else part.before
        yield _Pair(name, mine.value, part.value, before)


def _changes(got: CallResult, want: CallResult, traits: ReferenceTraits) -> tuple[list[_Pair], str]:
    """Also gives why some could not be compared."""
    pairs = [
        _Pair(name, got.changes[name].value, part.value, _tensor(part.before))
        for name, part in want.changes.items()
        if name in got.changes and (part.is_array or part.owner is None)
    ]
    mine, theirs = _one_sided(got, want), _one_sided(want, got)
    if not any(part.is_gradient for part in want.changes.values()):  # it took them another way
        mine = {name: part for name, part in mine.items() if not part.is_gradient}
    mine = {name: p for name, p in mine.items() if p.is_gradient or p.before is not None}

    # Each variant may have a module of its own. Their parameters are matched in order.
    own = [
        {name: part for name, part in side.items() if part.owner is not None or not part.is_given}
        for side in (mine, theirs)
    ]
    unchecked = ""
    if all(own):
        mine, theirs = (
            {name: part for name, part in side.items() if name not in taken}
            for side, taken in zip((mine, theirs), own, strict=True)
        )
        shapes = [[(p.is_gradient, np.shape(p.value)) for p in side.values()] for side in own]
        if shapes[0] == shapes[1]:
            matched = zip(own[0].values(), own[1].items(), strict=True)
            pairs += [_Pair(name, a.value, b.value, _tensor(b.before)) for a, (name, b) in matched]
        else:
            unchecked = (
                f"it changes {next(iter(own[0]))}, and the reference {next(iter(own[1]))}: "
                "their modules cannot be matched"
            )
    for name, part in theirs.items():
        if part.before is not None:
            raise _Mismatch(f"it leaves {name} as it was, and the reference changes it")
        if not part.is_gradient or _is_telling(part.value):
            raise _Mismatch(f"{name} is missing")
    for name, part in mine.items():
        if part.is_gradient and _is_telling(part.value):
            raise _Mismatch(f"it computes {name}, and the reference does not")
        if part.is_given and not part.is_gradient and traits.reads(name):
            raise _Mismatch(f"it changes {name}, and the reference does not")
    return pairs, unchecked


def _one_sided(result: CallResult, other: CallResult) -> dict[str, ResultPart]:
    """What only one of them changed. Working in place on what is then returned is no difference.

    An optimizer's own state is left out, since another optimizer may do the same job.
    """
    outputs = [part.value for part in result.outputs.values()]
    return {
        name: part
        for name, part in result.changes.items()
        if name not in other.changes
        and part.is_array
        and (not isinstance(part.owner, torch.optim.Optimizer) or ".state[" not in name)
        and not any(_is_same(part.value, output) for output in outputs)
    }


def _numbers(pair: _Pair, tolerance: float | None, room: Tensor | None = None) -> tuple[float, str]:
    """The relative error, and what is wrong."""
    name, got, want, before = pair
    if got.shape != want.shape:
        return float("nan"), f"{name} has the shape {list(got.shape)}, not {list(want.shape)}"
    # By the reference's dtype: computing coarsely must not earn a variant more room.
    allowed = TOLERANCES.get(want.dtype, 0.0) if tolerance is None else tolerance
    if is_identical(got, want):
        return 0.0, ""
    far = distance(got, want, before, room)
    if far.is_within(allowed):
        return far.whole, ""
    if far.has_other_nans:
        how = "is NaN or infinite in other places than the reference's"
    elif far.whole > allowed:
        how = f"has a relative error of {far.whole:.2g}, and {allowed:.2g} is allowed"
    else:
        limit = ELEMENT_FACTOR * allowed
        how = f"has an element with an error of {far.element:.2g}, and {limit:.2g} is allowed"
    at = [int(index) for index in np.unravel_index(far.worst, tuple(want.shape) or (1,))]
    values = (f"{tensor.flatten()[far.worst].item():.6g}" for tensor in (got, want))
    where = extent(got, want, before, allowed)
    worst = f"{at} is {' for '.join(values)}"
    spread = f"{where} are off, and " if where else ""
    return far.whole, f"{name} {how}: {spread}the worst, {worst}"


def _is_telling(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    wide = value.float() if value.element_size() == 1 else value  # float8 has few ops
    return bool(((wide != 0) & wide.isfinite()).any())


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return is_identical(a.flatten(), b.flatten()) if a.numel() == b.numel() else False
    return isinstance(a, np.ndarray) and _are_equal(a, b)


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor) or np.shape(a) != np.shape(b):
        return False
    return bool(np.all(a == b))


def _tensor(value: object) -> Tensor | None:
    return value if isinstance(value, Tensor) else None

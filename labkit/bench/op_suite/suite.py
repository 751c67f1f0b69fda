"""A Suite of one op, with a case for each way in which a profiled model calls it."""

import collections
import difflib
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from labkit import devices, units
from labkit.bench.definition import Mixed
from labkit.bench.op_suite import signature
from labkit.bench.op_suite.calls import Call, Overload, Unknown
from labkit.bench.op_suite.captured import captured_calls
from labkit.bench.op_suite.cases import Kept, arguments_of, case_of
from labkit.bench.op_suite.traced import fits, may_be, traced_call
from labkit.bench.suite import Suite
from labkit.bench.variants.variant import VariantLike
from labkit.errors import InputError
from labkit.profiles.ops import OpCalls
from labkit.profiles.profile import Profile
from labkit.results.cases import Case, case_id
from labkit.results.formatting import plural

BASELINE = "pytorch"
_OVERLOAD = "overload"  # a case's key, where it is not the suite's usual one
_TRANSFER_SHARE = 0.1
_META = torch.device("meta")
_FROM_THE_PROFILE = ("name", "cases", "inputs")


class OpSuite(Suite):
    """Its results also have each case's `calls`, and their `model_share` of the profile's time."""

    _weights: dict[str, tuple[int, float]]
    _parameters: str  # of a variant

    def _extended(self, table: pd.DataFrame) -> pd.DataFrame:
        found = [self._weights.get(key, (math.nan, math.nan)) for key in table["case"]]
        return table.assign(calls=[each[0] for each in found], model_share=[e[1] for e in found])


def of_profile(
    profile: Profile, name: object, variants: Mapping[str, Any] | None = None, **options: Any
) -> OpSuite:
    variants = _checked(variants, options)
    name = _full_name(profile, name)
    weight = next(each for each in (profile.weight, *profile.weights) if each in ("device", "host"))
    calls, left_out = _calls(profile, name, weight)
    device = devices.resolve(options.pop("device", profile._source and profile._source.device))
    cases, kept, weights = _cases(calls, profile.by(weight).total)
    usual = calls[0].op
    inputs = functools.partial(_inputs, str(usual), kept, device)

    examples = [_arguments(usual, case, {}, _META) for case in cases]
    op, widest = signature.widest(examples)
    parameters = signature.in_words(op, widest)
    for key, each in variants.items():
        if signature.most_arguments(each) < len(widest.positional):
            raise InputError(f"the model calls {name}({parameters}), and {key!r} takes fewer")
    count, share = (sum(column) for column in zip(*weights.values(), strict=True))
    note = (
        f"{name}({parameters}) took {units.percent(share)} of the profile's {weight} time, "
        f"in {plural(count, 'call')}. {left_out}"
    )
    own = signature.pytorchs_own(examples)
    options.setdefault("note", note.strip())
    suite = OpSuite(name, cases, inputs, {BASELINE: own, **variants}, device=device, **options)
    suite._weights, suite._parameters = weights, parameters
    return suite


def _checked(variants: object, options: Mapping[str, Any]) -> Mapping[str, VariantLike]:
    if not isinstance(variants := {} if variants is None else variants, Mapping):
        raise InputError(f'variants are a dict, such as {{"mine": fn}}, not {variants!r}')
    if BASELINE in variants:
        raise InputError(f"{BASELINE!r} is the name of PyTorch's own op: give yours another")
    if given := [name for name in _FROM_THE_PROFILE if name in options]:
        raise InputError(f"the suite takes its {given[0]} from the profile")
    return variants


def _full_name(profile: Profile, name: object) -> str:
    if reason := profile._why_no_shapes():
        raise InputError(reason)
    if not isinstance(name, str):
        raise InputError(f'an op is named by a string, such as "aten::addmm", not {name!r}')
    names = {each.name for each in profile._calls}
    if (full := name if name in names else f"aten::{name}") not in names:
        close = difflib.get_close_matches(name if "::" in name else full, names, 3)
        hint = f"it has {', '.join(close)}" if close else "`ops` lists them"
        raise InputError(f"this profile has no op {name!r}: {hint}")
    return full


def _overloads(name: str) -> list[Overload]:
    parts = re.fullmatch(r"(\w+)::(\w+)", name)
    packet = parts and getattr(getattr(torch.ops, parts[1], None), parts[2], None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        raise InputError(f"{name} is not an op of torch.ops here, so labkit cannot call it")
    every = (getattr(packet, overload) for overload in packet.overloads())
    return [op for op in every if torch._C._dispatch_has_kernel(op.name())]  # not TorchScript's


def _calls(profile: Profile, name: str, weight: str) -> tuple[list[Call], str]:
    """The longest first; and a sentence on those that cannot be made again."""
    overloads, calls = _overloads(name), list[Call]()
    unknown: list[tuple[OpCalls, str]] = []
    for traced in (each for each in profile._calls if each.name == name):
        try:
            if name == "aten::copy_" and _may_involve_the_host(profile, traced):
                raise Unknown("a trace does not say which of its tensors are on the GPU")
            calls.append(traced_call(overloads, traced, weight))
        except Unknown as reason:
            unknown.append((traced, str(reason)))
    more = "Only a profile from labkit.profile can capture it"
    if unknown and profile._source is not None:
        wanted = [op for op in overloads if any(fits(op, traced) for traced, _ in unknown)]
        try:
            captured = captured_calls(wanted, *profile._source)
        except Unknown as reason:
            more = f"And {reason}"
        else:
            calls += _with_times(captured, unknown, weight)
            more = "And the model did not make that call again, outside other ops"
    why = f"{unknown[0][1]}. {more}" if unknown else ""
    if not calls:
        raise InputError(f"{name} cannot be measured: {why}")
    count = sum(traced.calls for traced, _ in unknown)
    calls.sort(key=lambda call: -call.time_us)
    return calls, f"Left out, {plural(count, 'more call')}: {why}." if unknown else ""


def _may_involve_the_host(profile: Profile, copies: OpCalls) -> bool:
    """Not if they took far longer on the GPU than all of the profile's transfers together."""
    if "device" not in profile.weights:
        return False
    frames = profile.by("device")._frames()
    transfers_us = sum(own for name, own, _ in frames if re.match("Memcpy (HtoD|DtoH)", name))
    return _TRANSFER_SHARE * copies.total["device"] <= transfers_us


def _with_times(
    captured: list[Call], unknown: list[tuple[OpCalls, str]], weight: str
) -> list[Call]:
    """Takes from `unknown` what was captured. Calls that look alike in a trace share its time."""
    calls = []
    for traced, reason in list(unknown):
        if alike := [call for call in captured if may_be(call, traced)]:
            unknown.remove((traced, reason))
            for call in alike:
                share = call.repeats / sum(each.repeats for each in alike)
                repeats, time_us = max(1, round(share * traced.calls)), share * traced.total[weight]
                calls.append(call._replace(repeats=repeats, time_us=time_us))
    return calls


def _cases(
    calls: list[Call], total_us: float
) -> tuple[list[Case], dict[str, Kept], dict[str, tuple[int, float]]]:
    """And by case: what was captured, and the calls with their share of the time."""
    cases, kept = dict[str, Case](), dict[str, Kept]()
    weights: dict[str, tuple[int, float]] = collections.defaultdict(lambda: (0, 0.0))
    for call in calls:
        case, contents = case_of(call)
        if call.op is not calls[0].op:
            case[_OVERLOAD] = call.op._overloadname
        cases.setdefault(key := case_id(case), case)
        kept.setdefault(key, contents)
        count, share = weights[key]
        weights[key] = count + call.repeats, share + (call.time_us / total_us if total_us else 0)
    return list(cases.values()), kept, dict(weights)


def _inputs(usual: str, kept: dict[str, Kept], device: torch.device, /, **case: Any) -> Mixed:
    """Positive numbers where normal ones leave the op's domain, as a variance or a root does."""
    op = signature.op_named(usual)
    draw = functools.partial(_arguments, op, case, kept.get(case_id(case), {}), device)
    op, given = draw()
    results = tree_leaves(op(*given.positional, **given.keywords))
    floats = (each for each in results if isinstance(each, Tensor) and each.is_floating_point())
    is_finite = all(each.element_size() == 1 or each.isfinite().all() for each in floats)
    del given, results, floats
    return draw(positive=not is_finite)[1]  # anew, since the op may have worked in place


def _arguments(
    usual: Any, case: Case, kept: Kept, device: torch.device, *, positive: bool = False
) -> tuple[Overload, Mixed]:
    case = dict(case)
    op = getattr(usual.overloadpacket, case.pop(_OVERLOAD, usual._overloadname))
    arguments = arguments_of(op, case, kept, device, positive=positive)
    return op, signature.passed(op, arguments)

"""Read MIOpenDriver command lines, as MIOpen logs them and as people paste them."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from labkit.errors import InputError
from labkit.results.cases import Case, case_id
from labkit.suites.convolution import conv_cases
from labkit.text_files import quoted

MAX_BYTES = 2**24
_MAX_CASES = 500

_DTYPES = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16"}
# The flags that shape a convolution, each with its short name and the driver's default.
_FLAGS = {
    "batchsize": ("n", "100"), "in_channels": ("c", "3"), "out_channels": ("k", "32"),
    "in_h": ("H", "32"), "in_w": ("W", "32"), "fil_h": ("y", "3"), "fil_w": ("x", "3"),
    "pad_h": ("p", "0"), "pad_w": ("q", "0"), "pad_mode": ("z", "default"),
    "conv_stride_h": ("u", "1"), "conv_stride_w": ("v", "1"),
    "dilation_h": ("l", "1"), "dilation_w": ("j", "1"), "group_count": ("g", "1"),
    "in_layout": ("I", "NCHW"), "out_layout": ("O", "NCHW"),
    "forw": ("F", "0"), "mode": ("m", "conv"), "spatial_dim": ("_", "2"),
}  # fmt: skip
# The others are about depth, transposition, the filter's layout, or how the driver itself runs.
_OTHER_FLAGS = {
    "in_d": "!", "fil_d": "@", "conv_stride_d": "#", "pad_d": "$", "dilation_d": "^",
    "trans_output_pad_d": "%", "trans_output_pad_h": "Y", "trans_output_pad_w": "X",
    "fil_layout": "f", "pad_val": "r", "iter": "i", "verify": "V", "verification_cache": "C",
    "time": "t", "wall": "w", "search": "s", "printconv": "P", "dump_output": "o", "in_data": "d",
    "weights": "e", "bias": "b", "tensor_vect": "Z", "vector_length": "L", "in_bias": "a",
    "dout_data": "D", "solution": "S", "gpualloc": "G", "in_cast_type": "U", "out_cast_type": "T",
    "wei_cast_type": "R", "math_type": "M",
}  # fmt: skip
_SHORT = {name: short for name, (short, _) in _FLAGS.items()} | _OTHER_FLAGS
# A word processor makes one dash of two.
_NAMES = {
    spelt: name
    for name, short in _SHORT.items()
    for spelt in (f"--{name}", f"-{name}", f"-{short}")
}

_COMMAND = re.compile(
    r"""(?:MIOpenDriver(?:\.exe)?["']?\s+|^[\s"'$>\d]*(?=conv\w*\s+-))(\w+)(?=\s+-|\W*$)""", re.I
)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")  # from grep, or a build server's log
_SHELL_END = re.compile(r"[|;&<]|\s\d?>|\s#")
# Word processors make long dashes, and quotes and commas come from spreadsheets and lists.
_PLAIN = str.maketrans({"–": "-", "—": "--", "−": "-", **dict.fromkeys("=,\"'`“”‘’\u200b", " ")})


class Listing(NamedTuple):
    cases: list[Case]
    skipped: list[str]  # such as "line 3: backward weights"


class _Skipped(Exception):
    """A sound command, for something that labkit does not run."""


def read(lines: Iterable[str]) -> Listing:
    """Lines without a command, such as the rest of a log, are passed over."""
    cases, skipped = dict[str, Case](), []
    outcomes: dict[tuple[str, str], str] = {}  # a log repeats its lines at every step
    for number, operation, arguments in _commands(lines):
        if (operation, arguments) not in outcomes:
            try:
                case, reason = _case(operation.lower(), arguments), ""
                cases.setdefault(case_id(case), case)
            except _Skipped as skip:
                reason = str(skip)
            except InputError as error:
                raise InputError(f"line {number}: {error}") from None
            outcomes[operation, arguments] = reason
        if reason := outcomes[operation, arguments]:
            skipped.append(f"line {number}: {reason}")
        if len(cases) > _MAX_CASES:
            raise InputError(f"there are more than {_MAX_CASES} different convolutions")
    if not cases:
        why = f"every command is skipped, such as {skipped[0]}" if skipped else ""
        raise InputError(why or "no line is a MIOpenDriver command")
    return Listing(list(cases.values()), skipped)


def _commands(lines: Iterable[str]) -> Iterator[tuple[int, str, str]]:
    """Each one's line number, operation and arguments. A line that starts with a flag goes on."""
    start, operation, parts, continued = 0, "", list[str](), False
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        line = _COLOUR_CODE.sub("", line).strip().lstrip("\ufeff")
        text = line.rstrip("\\")
        plain = text.translate(_PLAIN)
        match = None if text.startswith("#") else _COMMAND.search(plain)
        if operation and not match and (continued or _starts_with_flag(plain)):
            parts.append(plain)
        else:
            if operation:
                yield start, operation, " ".join(parts)
            start, operation, parts = number, "", []
            if match:
                operation, parts = match[1], [plain[match.end() :]]
        continued = text != line and bool(operation)
    if operation:
        yield start, operation, " ".join(parts)


def _starts_with_flag(line: str) -> bool:
    first = "".join(line.split(maxsplit=1)[:1])
    return first in _NAMES or re.match(r"--[a-z]", first) is not None


def _flags(arguments: str) -> dict[str, str]:
    words = _SHELL_END.split(arguments, maxsplit=1)[0].split()
    if not words:  # legal, but far more likely cut off than meant
        raise InputError("the command has no flags")
    flags = {name: default for name, (_, default) in _FLAGS.items()}
    for flag, value in itertools.zip_longest(words[::2], words[1::2]):
        if flag not in _NAMES:
            raise InputError(f"{quoted(flag)} is not a flag of MIOpenDriver conv")
        if value is None or value in _NAMES:
            raise InputError(f"{flag} has no value")
        flags[_NAMES[flag]] = value
    return flags


def _case(operation: str, arguments: str) -> Case:
    if operation not in _DTYPES:
        raise _Skipped(f"{quoted(operation)} is not a convolution in fp32, fp16 or bf16")
    flags = _flags(arguments)

    def number(name: str) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", flags[name]):
            raise InputError(f"--{name} takes a whole number, not {quoted(flags[name])}")
        return int(flags[name])

    def pair(name: str) -> list[int]:
        return [number(f"{name}_h"), number(f"{name}_w")]

    _require_forward_2d(flags, number("forw"), number("spatial_dim"))
    size, taps, stride, dilation, padding = map(
        pair, ("in", "fil", "conv_stride", "dilation", "pad")
    )
    if flags["pad_mode"] != "default" and [1, 1] in (dilation, taps) and all(stride):
        same = [max(f - (n % s or s), 0) // 2 for n, f, s in zip(size, taps, stride, strict=True)]
        padding = same if flags["pad_mode"] == "same" else [0, 0]
    return conv_cases.canonical(
        width=size[1], height=size[0], inputs=number("in_channels"), outputs=number("out_channels"),
        dtype=_DTYPES[operation], layout=flags["in_layout"].lower(), batch=number("batchsize"),
        filter=taps, padding=padding, stride=stride, dilation=dilation,
        groups=number("group_count") or 1,
    )  # fmt: skip


def _require_forward_2d(flags: dict[str, str], direction: int, dimensions: int) -> None:
    for name, choices in [("mode", ("conv", "trans")), ("pad_mode", ("default", "same", "valid"))]:
        if flags[name] not in choices:
            raise InputError(f"--{name} is one of {', '.join(choices)}, not {quoted(flags[name])}")
    if direction > 7:
        raise InputError(f"--forw adds up 1, 2 and 4, so it cannot be {direction}")
    if direction and not direction & 1:  # 0 means all three
        raise _Skipped({2: "backward data", 4: "backward weights"}.get(direction, "backward"))
    if dimensions != 2:
        raise _Skipped(f"a {dimensions}-D convolution")
    if flags["mode"] == "trans":
        raise _Skipped("a transposed convolution")
    layouts = {flags["in_layout"].upper(), flags["out_layout"].upper()}
    if layouts not in ({"NCHW"}, {"NHWC"}):
        raise _Skipped("its input and output are not both NCHW, or both NHWC")

import gzip

import pytest
import torch
from helpers import public_file
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit.suites.convolution import miopen
from labkit.suites.convolution.conv_cases import problem_of

FLAGS = "-n 2 -c 8 -H 9 -W 7 -k 4 -y 3 -x 1 -p 1 -q 0 -u 2 -v 1 -l 1 -j 1 -m conv -g 2 -F 1 -t 1"
LINE = f"./bin/MIOpenDriver convbfp16 {FLAGS}"
CASE = {
    "width": 7, "height": 9, "inputs": 8, "outputs": 4, "dtype": "bf16", "layout": "nchw",
    "batch": 2, "filter": [3, 1], "stride": [2, 1], "groups": 2,
}  # fmt: skip


def read(text):
    return miopen.read(text.splitlines())


def test_the_public_resnet50_file():
    suite = labkit.suites.conv(commands=public_file("traces/miopendriver_resnet50_fp16_bs128.txt"))
    reasons = [text.partition(": ")[2] for text in suite._skipped]
    assert (reasons.count("backward data"), reasons.count("backward weights")) == (19, 20)
    problems = [problem_of(case, torch.device("cpu")) for case in suite.cases]
    assert len(problems) == 20 and len(reasons) == 39
    assert sum(2 * problem.out_elements * problem.depth for problem in problems) == 355756670976
    assert {(problem.dtype, problem.batch) for problem in problems} == {(torch.float16, 128)}


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"convbfp16 {FLAGS}",
        f"other output\nMIOpen(HIP): Command [LogCmdConvolution] {LINE}\n\n{LINE}\nDone.",
        f"MIOpen(HIP): Command [LogCmdFindConvolution] MIOpenDriver.exe convbfp16 {FLAGS}",
        f"#!/bin/sh\n# {LINE} -n 5\nMIOPEN_FIND_MODE=1 {LINE} 2>&1 | tee log  # the stem",
        f"     12 {LINE} -# 1 -! 1 # the stem",
        f"$ {LINE} > log; echo done",
        f'"{LINE}",',
        f"```\n- `{LINE}`\n```",
        f"{LINE}\n- a remark\n---\n-- regards",
        LINE.replace(" -k", " \\\n  -k").replace("-y ", "-y \\\n"),
        LINE.replace(" -n", " \\\n  -n"),
        LINE.replace(" -k", "\n-k"),
        LINE.replace(" -", " –").replace(" ", "\N{NO-BREAK SPACE}"),
        LINE.replace(" ", "\t"),
        LINE.replace("MIOpenDriver", "\x1b[01;31m\x1b[KMIOpenDriver\x1b[m") + "\x1b[0m",
        LINE.replace("-n 2", "--batchsize=2").replace("-c 8", "–in_channels 8"),
        LINE.replace("-F 1", "-F 5"),
        LINE.replace("-F 1", ""),
        LINE.replace("-p 1", "-p 9 --pad_mode same"),
    ],
)
def test_a_line_as_people_have_it(text):
    assert read(text) == ([CASE], [])


def test_the_drivers_defaults():
    sizes = {"width": 32, "height": 32, "inputs": 3, "outputs": 32, "dtype": "fp32"}
    assert read("conv -I NHWC -O NHWC").cases == [{**sizes, "batch": 100, "padding": 0}]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f"{LINE} -F 6", "backward"),
        (f"{LINE} --spatial_dim 3", "a 3-D convolution"),
        (f"{LINE} -m trans", "a transposed convolution"),
        (f"{LINE} -I NHWC", "its input and output are not both NCHW, or both NHWC"),
        ("MIOpenDriver convint8 -n 1", "'convint8' is not a convolution in fp32, fp16 or bf16"),
        ("MIOpenDriver bnorm --any 1", "'bnorm' is not a convolution in fp32, fp16 or bf16"),
    ],
)
def test_what_is_skipped_says_why(line, reason):
    assert read(f"{LINE}\n\n{line}") == ([CASE], [f"line 3: {reason}"])


def test_the_math_type_that_current_miopen_logs_is_read():
    logged = f"MIOpen(HIP): Command [LogCmdConvolution] {LINE} -F 1 -t 1 -M 0 -S 85"
    assert miopen.read([logged]) == miopen.read([LINE])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"\n{LINE} --in_hh 3", "line 2: '--in_hh' is not a flag"),
        (f"{LINE} -H", "-H has no value"),
        (f"{LINE} -H -W 3", "-H has no value"),
        (f"{LINE} -H 1.5", "--in_h takes a whole number, not '1.5'"),
        (f"{LINE} -c 1,024", "'024' is not a flag"),
        (f"{LINE} -u 0", "stride is a whole number from 1 up"),
        (f"{LINE} -g 3", "3 groups do not divide 8 inputs"),
        (f"{LINE} -y 12", "reaches further"),
        (f"{LINE} -m pool", "--mode is one of conv, trans"),
        (f"{LINE} -F 9", "cannot be 9"),
        (f"{LINE} -F 2", "every command is skipped, such as line 1: backward data"),
        (f"{LINE}\n./bin/MIOpenDriver conv", "line 2: the command has no flags"),
        (f"{LINE} {LINE}", "'./bin/MIOpenDriver' is not a flag"),
        ("a, b\n1, 2", "no line is a MIOpenDriver command"),
        ("\n".join(f"conv -n {n}" for n in range(1, 502)), "more than 500"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_lines(text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


@given(st.lists(st.sampled_from([*LINE.split(), "\n", "\\", "#", "0", "-z", "same", "'"])))
def test_any_jumble_is_read_or_refused(words):
    try:
        assert read("MIOpenDriver conv " + " ".join(words)).cases
    except labkit.errors.InputError as error:
        assert "line" in str(error)


def test_text_lists_and_files(tmp_path):
    path = tmp_path / "a -b.txt.gz"
    path.write_bytes(gzip.compress(f"{LINE}\r\n".encode("utf-16")))
    for commands in (LINE, [LINE], path, str(path), f"{LINE}\n" * 500):
        assert labkit.suites.conv(commands=commands).cases == [CASE]
    for commands, cause in [
        ("missing.txt", "there is no file"),
        (5, "not int"),
        ("x\n" * miopen.MAX_BYTES, "larger than the limit of 16 MiB"),
    ]:
        with pytest.raises(ValueError, match=cause):
            labkit.suites.conv(commands=commands)

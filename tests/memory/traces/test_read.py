import gzip
import json

import pytest
from helpers import public_file

from labkit.memory.planner import Buffer, aligned, peak_live_bytes
from labkit.memory.traces.read import read_trace

MOBILENET, RESNET = "webnn_mobilenetv2_nchw", "webnn_resnet50v2_nchw"
SUPER = "directml_samples_directmlxsuperresolution"
# Allocations; then the sum and the peak, as requested and as aligned.
REQUESTS = {
    MOBILENET: (9, 69_402_624, 50_397_184, 69_402_624, 50_397_184),
    RESNET: (9, 421_724_160, 402_718_720, 421_724_160, 402_718_720),
    SUPER: (46, 736_107_116, 735_372_140, 738_000_896, 735_707_136),
}


@pytest.fixture
def read(tmp_path):
    def call(content):
        (tmp_path / "t").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(tmp_path / "t")

    return call


@pytest.mark.parametrize(
    ("folder", "name", "heaps"),
    [
        ("2022-03-04", MOBILENET, (7, 67_108_864)),
        ("2022-03-04", RESNET, (8, 436_207_616)),
        ("2022-03-04", SUPER, (12, 755_171_328)),
        (".", MOBILENET, (6, 79_691_776)),
        (".", RESNET, (8, 570_425_344)),
        (".", SUPER, (8, 1_119_879_168)),
    ],
)
def test_gpgmm_captures(folder, name, heaps):
    trace = read_trace(public_file(f"gpgmm/{folder}/{name}.json"))
    padded = [b._replace(size_bytes=aligned(b.size_bytes, trace.alignment)) for b in trace.buffers]
    figures = [len(trace.buffers)]
    for buffers in (trace.buffers, padded):
        figures += [sum(buffer.size_bytes for buffer in buffers), peak_live_bytes(buffers)]
    assert (tuple(figures), trace.recorded_heaps, trace.warnings) == (REQUESTS[name], heaps, [])
    assert len(trace.layouts()) == len(set(trace.kinds)) > 1


def test_reading_the_gpgmm_stub_capture():
    with pytest.raises(ValueError, match="no allocations"):
        read_trace(public_file(f"gpgmm/stub/{RESNET}.json"))


def capture(**resource):
    request = {"ph": "i", "name": "ResourceAllocator.CreateResource"}
    request["args"] = {"resourceDescriptor": {"Dimension": 1, "Width": 8, **resource}}
    return json.dumps([request, {"ph": "N", "name": "ResourceAllocation", "id": "0x1"}])


def test_a_cut_off_capture_keeps_its_unfreed_texture(read):
    trace = read(capture(Dimension=3, Height=4, Format=10, MipLevels=0)[:-1] + ', {"ph')
    assert trace.buffers == [Buffer(2, 3, 8 * (32 + 8 + 2 + 1))] and "cut off" in trace.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "id,lower,upper,size\na,0,3,1024\nb,2,5,2000000\n",
        '\ufeffMy buffers;;\r\n\r\n"Size";Lower ;UPPER;\r\n1.024;0;3;\r\n;;;\r\n2.000.000;2;5,0;',
        'buffer, start, end, size\n"a,1", 0, 2, "1,024"\n# note\nb, 2, 4, 2000000.0\n',
        "```\nid,lower,upper,size\n#1,0,3,1024\n#2,2,５,2000000\nTotal,2,8,2001024\n```",
        "lower\tupper\tsize\n0\t3\t1\u202f024\nlower\tupper\tsize\n2\t5\t2.000000e+06\n",
    ],
)
def test_csv_as_people_save_it(read, text):
    for content in (text, gzip.compress(text.removeprefix("\ufeff").encode("utf-16"))):
        assert read(content).buffers == [Buffer(0, 3, 1024), Buffer(2, 5, 2_000_000)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,lower,size\n", "the columns lower, upper, size"),
        ("lower,upper,size\n", "no allocations"),
        ("lower,upper,size,size\n", "a column twice"),
        ("lower,upper,size\n0,1\n", "line 2: it has 2 fields"),
        ("lower,upper,size\n0,1,1,024\n", "line 2: it has 4 fields"),
        ("lower,upper,size\n\n0,1,1.5\n", "line 3: size is '1.5'"),
        ("lower,upper,size\n0,1,8.000\n", "ambiguous"),
        ("lower,upper,size\n0,1,1.05E+06\n", "may be rounded"),
        ("lower,upper,size\n0,1,-4\n", "a size is from 0"),
        ("lower,upper,size\n0,1," + "9" * 25, "a size is from 0"),
        ("lower,upper,size\n4,4,1\n", "not after its start"),
        pytest.param(gzip.compress(b"lower,upper,size\n0,1,1024\n")[:-9], "cut off", id="cut gzip"),
        (capture(Dimension=3, Height=4, Format=71), "event 1: .* format 71"),
        (capture(Width=None), "event 1"),
    ],
)
def test_bad_files_name_the_cause(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)

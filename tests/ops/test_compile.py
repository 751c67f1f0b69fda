import json
import os
import re
import sys

import pytest
from helpers import ROOT, run

# The GeForce cards run the same kernels, so they share the dtypes out, which saves minutes.
DTYPES = dict.fromkeys(["sm_90", "gfx942", "gfx1151"], "bf16 fp16 fp32")
DTYPES |= {"sm_86": "fp16", "sm_89": "bf16", "sm_120": "bf16"}


@pytest.mark.parametrize("target", DTYPES)
def test_every_kernel_compiles_and_a_new_size_compiles_nothing(target):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    script = [sys.executable, ROOT / "tests/ops/compile_kernels.py"]
    done = run(target, *DTYPES[target].split(), command=script, env=environment)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])

    ops = ROOT / "labkit/ops"
    paths = [*ops.glob("kernels/*.py"), ops / "interpolate/resize_kernel.py"]
    hopper_only = {"conv_tma", "conv_frames", "winograd_products"}
    sources = [
        path.read_text() for path in paths if target == "sm_90" or path.stem not in hopper_only
    ]
    assert set(re.findall(r"def (\w+_kernel)\(", "".join(sources))) <= set(result["kernels"])
    for counts in result["counts"].values():
        assert len(set(counts)) == 1

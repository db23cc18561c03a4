import json
import os
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT

# The most shared memory that one block may have, from NVIDIA's table of compute capabilities.
SHARED_KB = {80: 163, 89: 99, 90: 227}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KB)
def test_every_kernel_compiles_fits_and_multiplies_on_the_tensor_cores(capability):
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.gpu.compiling", str(capability)],
        cwd=ROOT,
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    built = json.loads(done.stdout)
    names = {"rotate_and_store", "copy_pages", "attend", "merge", "_add_rms_norm", "_gate", "_pick"}
    names |= (products := {"delta_rule", "grouped_product", "_multiply_int4"})
    assert {each["kernel"] for each in built} == names
    assert all(each["cubin"] and each["shared"] <= SHARED_KB[capability] * 1024 for each in built), built
    attention = [each for each in built if each["kernel"] == "attend"]
    assert {each["dim"] for each in attention} == {64, 128, 256, 512}
    assert all(each["tensor_cores"] for each in built if each["kernel"] in {"attend", *products})

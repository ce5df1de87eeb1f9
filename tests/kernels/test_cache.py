import shutil
import subprocess
import sys
from pathlib import Path

import ckv_kernels

SCRIPT = """
import numpy as np
from ckv_kernels.cpu.select import rescore
ones = np.ones((1, 1), "f")
print(rescore(ones, ones, np.array([[0]])).item(), len(rescore.stats.cache_hits))
"""


def test_an_upgrade_that_changes_only_a_helper_is_not_hidden_by_compiled_kernels(tmp_path):
    copy = tmp_path / "ckv_kernels"
    shutil.copytree(Path(ckv_kernels.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))

    def run():
        return subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, text=True).split()

    assert [run(), run()] == [["1.0", "0"], ["1.0", "1"]]
    helper = copy / "cpu" / "simd.py"
    helper.write_text(helper.read_text() + "\n\n@leaf\ndef at(array, offset):\n    return np.float32(3)\n")
    assert run() == ["9.0", "0"]

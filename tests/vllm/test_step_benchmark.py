import json
import subprocess
import sys


def test_the_steps_vllm_baseline_says_that_it_lacks_its_kernels(main_python):
    small = ["--shape=default", "--items=1000", "--batch=4", "--users=8", "--seconds=0.1", "--device=cpu"]
    command = [main_python, "-m", "ckv", "bench", "step", *small, "--json", "--vllm-python", sys.executable]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    medians = {name: timing["median_us"] for name, timing in result["timings"].items()}
    assert [key for key in result if "vllm" in key] == ["speedup_over_vllm_without_its_kernels"]
    ratio = medians["vllm_without_its_kernels"] / medians["collective"]
    assert result["speedup_over_vllm_without_its_kernels"] == ratio

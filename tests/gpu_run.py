"""`make gpu`: runs each part whatever became of the last, and writes report.json and log.txt.

It needs only the standard library, and runs the project from this clone.

The interpreter needs torch, Triton, pytest, click, grpcio, Jinja2, Matplotlib, Numba, NumPy,
prometheus-client, protobuf, safetensors, SciPy, tqdm and uvloop. The other dependencies may come from `make
gpu-wheels`, which fetches them for Python 3.12 on x86-64 Linux. `make gpu` takes PYTHON, OUT, PARTS and
BENCH_FLAGS. docs/results/trials.md has each part's goal.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("cli", "kernels", "loadtest", "models", "offline", "plugin", "proto", "server", "store")
TOTAL_SECONDS = 570

WHEEL_FOLDER = ROOT / "build" / "gpu-wheels"
WHEELS = {
    "apsw": "apsw",
    "duckdb": "duckdb",
    "faiss": "faiss-cpu",
    "grpc_health": "grpcio-health-checking==1.71.0",  # A newer one demands as new a grpcio.
    "grpc_reflection": "grpcio-reflection==1.71.0",
    "hdrh": "hdrhistogram",
    "nanoarrow": "nanoarrow",
    "valkey": "valkey",
}
"""By module: our dependencies that an image made for torch seldom has."""


class Part(NamedTuple):
    name: str
    arguments: str  # To Python.
    seconds: float  # Its limit.


def bench(name, flags, seconds):
    more = os.environ.get("BENCH_FLAGS", "")
    return Part(name, f"-m ckv bench --device cuda --seconds 1 --json {flags} {more}", seconds)


def stages():
    """The parts of one stage run at once, so whatever is timed has a stage to itself."""
    tests = "-m pytest -q -rfEs --durations=5 -p no:cacheprovider" + " -n 4" * bool(find_spec("xdist"))
    return [
        [bench("attention", "attention --batch 256", 90)],
        [
            Part("tests", f"{tests} -m 'not long' tests/gpu", 200),
            Part("commands", f"{tests} -m long tests/gpu", 200),
            bench("memory", "memory --users 1000000", 240),
        ],
        [bench("step", "step --batch 256", 90)],
        [Part("demo", "-m ckv demo --json", 120)],
        [bench("loading", "memory --users 1000", 45)],
        [bench("rank", "rank", 45)],
        [bench("frontends", "frontends --window 256 --seconds 3", 90)],
        [bench("serve", "serve --shape reference --users 64 --seconds 5", 90)],
    ]


def run_part(part, seconds, environment):
    """Its record, and its output."""
    if seconds <= 0:
        return {"status": "no time left"}, ""
    began = time.monotonic()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, *shlex.split(part.arguments)]
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=out, stderr=errors, start_new_session=True
        )
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):  # Its servers too, which would hold the GPU's memory.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0)
        errors.seek(0)
        printed, logged = out.read(), errors.read()
    record = {"status": status, "seconds": round(time.monotonic() - began, 1)}
    with suppress(ValueError):
        record["result"] = json.loads(printed)
    return record, logged + printed


def run_stages(stages, out, environment, seconds=TOTAL_SECONDS):
    """The files are brought up to date after each stage, in case the machine goes away."""
    deadline, report, log = time.monotonic() + seconds, {}, ""
    out.mkdir(parents=True, exist_ok=True)
    for stage in stages:
        left = deadline - time.monotonic()
        with ThreadPoolExecutor() as threads:
            running = [threads.submit(run_part, part, min(part.seconds, left), environment) for part in stage]
        for part, future in zip(stage, running, strict=True):
            report[part.name], output = future.result()
            log += f"==== {part.name}: python {part.arguments}\n{output}\n"
            status = report[part.name]["status"]
            print(f"{part.name}: {status}" + f"\n{output[-1500:]}" * (status != "passed"), flush=True)
        (out / "report.json").write_text(json.dumps(report, indent=1) + "\n")
        (out / "log.txt").write_text(log)
    return all(record["status"] == "passed" for record in report.values())


def fetch_wheels():
    platforms = [f"--platform=manylinux{glibc}_x86_64" for glibc in ("_2_28", "_2_27", "_2_17", "2014")]
    wanted = "--no-deps", "--only-binary=:all:", "--python-version=3.12", *platforms, *WHEELS.values()
    for old in WHEEL_FOLDER.glob("*.whl"):
        old.unlink()
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", WHEEL_FOLDER, *wanted], check=True)


def install_missing(folder):
    """Only what is missing, so that faiss-gpu is not hidden. The parts that need none run regardless."""
    if missing := [name for module, name in WHEELS.items() if not find_spec(module)]:
        flags = "-q", "--no-index", "--no-deps", "--no-compile", "--find-links", WHEEL_FOLDER
        if subprocess.run(
            [sys.executable, "-m", "pip", "install", *flags, "-t", folder, *missing]
        ).returncode:
            print(f"{', '.join(missing)} could not be installed; see `make gpu-wheels`", file=sys.stderr)


def main():
    names = [part.name for stage in stages() for part in stage]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, nargs="?", default=ROOT / "build" / "gpu")
    parser.add_argument("parts", nargs="*", help=f"Some of {', '.join(names)}.")
    parser.add_argument("--fetch-wheels", action="store_true", help="For Python 3.12 on x86-64 Linux.")
    options = parser.parse_args()
    if options.fetch_wheels:
        return fetch_wheels()
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {min(unknown)}; there are {', '.join(names)}")
    began = time.monotonic()
    # Otherwise the tests would pass on the pretend GPU, and the demo on the CPU.
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit(f"{sys.executable} has no torch that sees a GPU")
    with tempfile.TemporaryDirectory() as site:
        install_missing(site)
        path = [*(str(ROOT / name) for name in PACKAGES), site, os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "PYTHONUNBUFFERED": "1",
        }
        chosen = [[part for part in stage if part.name in (options.parts or names)] for stage in stages()]
        passed = run_stages(chosen, options.out, environment, TOTAL_SECONDS - (time.monotonic() - began))
    print(f"See {options.out / 'report.json'} and {options.out / 'log.txt'}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()

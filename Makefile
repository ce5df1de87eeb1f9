PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests run against. `make demo TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
# The Triton that this torch's CUDA build brings, as in the GPU image. Its CPU build asks for none.
TRITON = $(if $(filter torch==2.13.0,$(TORCH)),'triton==3.7.1; sys_platform == "linux"')

.PHONY: demo test test-long test-vllm install lint docs freeze proto gpu gpu-wheels

demo: install
	$(BIN)/ckv demo

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile
test: install
	$(PYTEST) -m 'not long'

# Kills, fail-overs, torchrun, the demo, the server benchmarks, and then vLLM.
test-long: install .venv-triton-3.6/.installed
	$(PYTEST) -m long
	$(MAKE) test-vllm

# Two at once, without xdist: each of its workers would spend half a minute importing vLLM.
VLLM_PYTEST := OMP_NUM_THREADS=1 .venv-vllm/bin/python -m pytest -q
VLLM_BENCHMARK := tests/vllm/test_step_benchmark.py
test-vllm: .venv-vllm/.installed
	$(VLLM_PYTEST) $(VLLM_BENCHMARK) & $(VLLM_PYTEST) --ignore=$(VLLM_BENCHMARK) tests/vllm; \
		status=$$?; wait $$! && exit $$status

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Redraws docs/reference from the code, and the tables and plots of the results and the README from their JSON.
docs: install
	PYTHONPATH=tools $(BIN)/python -m docgen

# Adds this commit's stored files, answers and names to tests/releases. It needs valkey-server.
freeze: install
	OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m releases.frozen

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIP_FLAGS) '$(TORCH)' $(TRITON) --editable '.[dev]'
	touch $@

# Releases of Triton compile differently, so the kernels are checked on the oldest too.
.venv-triton-3.6/.installed: | $(VENV)/.installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(@D) \
		'triton==3.6.0; sys_platform == "linux"'
	touch $@

# vLLM and its pins. The rest, torch included, comes from $(VENV). pip would take minutes over this.
SITE_PACKAGES = -c 'import site; print(site.getsitepackages()[0])'
.venv-vllm/.installed: $(VENV)/.installed tests/vllm/requirements.txt
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-vllm
	$(BIN)/uv pip install --quiet --python .venv-vllm --no-deps \
		--requirement tests/vllm/requirements.txt --editable tests/vllm/platform
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$(.venv-vllm/bin/python $(SITE_PACKAGES))/main.pth"
	touch $@

include docs/benchmarks/measure.mk

# The GPU's tests, benchmarks and demo, in under ten minutes. It changes no environment; see docs/gpu.md.
OUT ?= build/gpu
gpu:
	$(PYTHON) tests/gpu_run.py $(OUT) $(PARTS)

# What `make gpu` needs on a machine that has no package index.
gpu-wheels:
	$(PYTHON) tests/gpu_run.py --fetch-wheels

# An old generator, in an environment of its own: newer ones emit stubs that demand the newest protobuf.
proto: .venv-proto/.installed
	.venv-proto/bin/python -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto \
		--grpc_python_out=proto proto/collectivekv/v1/*.proto

.venv-proto/.installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet grpcio-tools==1.71.0
	touch $@

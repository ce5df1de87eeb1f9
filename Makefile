PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests run against. `make demo TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
# The Triton that this torch's CUDA build brings, as in the GPU image. Its CPU build asks for none.
TRITON = $(if $(filter torch==2.13.0,$(TORCH)),'triton==3.7.1; sys_platform == "linux"')

.PHONY: demo test test-long test-vllm install lint docs freeze proto bench bench-trained gpu gpu-wheels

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

# Every CPU benchmark in the docs. Run it on an idle machine; it takes about 45 minutes.
BENCHMARKS := limits attention attention-hstu rank step step-history step-long step-1 step-default host rules \
	serve batch capacity memory search scaling workers frontends resume cold refresh ingest
bench: install .venv-release/.installed .venv-rectools/.installed .venv-vllm/.installed
	for name in $(BENCHMARKS); do $(MAKE) --always-make docs/benchmarks/$$name.json || exit; done
	$(MAKE) docs

# The Last.fm models that `ckv quality $(DATA) --out $(WORK) --only 'repeats/*'` left, on their own histories.
TRAINED := $(foreach model,window-50 window-200 window-2048 default,$(model)-step $(model)-serve) default-partial
bench-trained: install
	for name in $(TRAINED); do $(MAKE) --always-make docs/benchmarks/lastfm-$$name.json || exit; done
	$(MAKE) docs

RELEASE := --release-python .venv-release/bin/python
FLAGS_attention-hstu := --model hstu
FLAGS_step := $(RELEASE)
FLAGS_step-history := --history 2048
FLAGS_step-long := --window 16384
FLAGS_step-1 := --batch 1 $(RELEASE)
FLAGS_step-default := --batch 1 --shape default $(RELEASE) --rectools-python .venv-rectools/bin/python \
	--vllm-python .venv-vllm/bin/python
FLAGS_frontends := --shape default --window 40
FLAGS_ingest := $(RELEASE)
FLAGS_train = $(RELEASE) --events $(DATA)/ml-100k/u.data

TRAINED_FLAGS_serve := --users 64 --batch 64
TRAINED_FLAGS_partial := --users 1000
docs/benchmarks/lastfm-%.json: NAME = $(lastword $(subst -, ,$*))
docs/benchmarks/lastfm-%.json:
	$(BIN)/ckv bench $(NAME) --bundle $(WORK)/bundles/lastfm-100-$(*:-$(NAME)=)-collective \
		--events $(DATA)/lastfm-100/events.parquet $(TRAINED_FLAGS_$(NAME)) --device cpu --json > $@.partial
	mv $@.partial $@

docs/benchmarks/%.json:
	$(BIN)/ckv bench $(firstword $(subst -, ,$*)) $(FLAGS_$*) --device cpu --json > $@.partial
	mv $@.partial $@

# The first release, from this clone's history, as a baseline.
.venv-release/.installed:
	$(PYTHON) -m venv .venv-release
	git archive --prefix=first/ --output=.venv-release/first.tar.gz 694eb53
	.venv-release/bin/pip install --quiet '$(TORCH)' .venv-release/first.tar.gz
	touch $@

.venv-rectools/.installed:
	$(PYTHON) -m venv .venv-rectools
	.venv-rectools/bin/pip install --quiet '$(TORCH)' 'rectools[torch]'
	touch $@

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

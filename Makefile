PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests run against. `make demo TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0

.PHONY: demo test install lint proto

demo: install
	$(BIN)/ckv demo

test: install
	$(BIN)/pytest -q

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@

# An old generator, in an environment of its own: newer ones emit stubs that demand the newest protobuf.
proto: .venv-proto/.installed
	.venv-proto/bin/python -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto \
		--grpc_python_out=proto proto/collectivekv/v1/*.proto

.venv-proto/.installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet grpcio-tools==1.71.0
	touch $@

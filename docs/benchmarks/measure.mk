# The commands behind the JSON in this folder. The Makefile at the root includes them.
# DATA and WORK are the folders of `ckv quality $(DATA) --out $(WORK)`, which makes quality.json.
.PHONY: bench bench-trained trials trials-longest compiled insights studies

# A command that fails leaves the old figures.
KEEP = > $@.partial && mv $@.partial $@

# Every CPU benchmark in the docs. Run it on an idle machine; it takes about half an hour.
BENCHMARKS := limits attention attention-hstu rank step step-history step-long step-1 step-default host rules \
	serve batch capacity memory search scaling workers frontends resume cold refresh ingest size live-quality drift-cost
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
		--events $(DATA)/lastfm-100/events.parquet $(TRAINED_FLAGS_$(NAME)) --device cpu --json $(KEEP)

docs/benchmarks/size.json:
	$(BIN)/python -c "from ckv_loadtest.bench.harness import SHAPES, collective; \
		from ckv_models.synthetic import random_bundle; from pathlib import Path; \
		random_bundle(collective(SHAPES['reference'])).save(Path('build/reference'))"
	$(BIN)/ckv size build/reference --users 100000000 --history 2048 --rate 50000 --event-bytes 215 \
		--device cpu --json $(KEEP)

docs/benchmarks/live-quality.json:
	$(BIN)/python -m ckv_loadtest.bench.live_quality $(KEEP)

docs/benchmarks/drift-cost.json:
	$(BIN)/python -m ckv_loadtest.bench.drift --json $(KEEP)

docs/benchmarks/%.json:
	$(BIN)/ckv bench $(firstword $(subst -, ,$*)) $(FLAGS_$*) --device cpu --json $(KEEP)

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

# Failures and load, in about 20 minutes. The second has 1,000 kills on each store and the fuzzing: three hours.
TRIALS := LONG_TRIALS=1 TRIAL_FIGURES=docs/benchmarks/trials OMP_NUM_THREADS=1 $(BIN)/pytest -q
trials: install
	$(TRIALS) tests/server/scheduler/test_overload.py tests/server/handlers/test_malformed.py \
		$(foreach name,one_server valkey fleet,tests/server/trials/test_$(name).py)
	$(MAKE) docs

trials-longest: install
	$(TRIALS) tests/server/trials/test_random_operations.py
	$(TRIALS) -k mutated tests/offline tests/server/serving
	$(MAKE) docs

# What Triton's compiler makes of the kernels, with both releases.
COMPILE := $(BIN)/python -m triton_compile reference reference-hstu reference-paper
compiled: install .venv-triton-3.6/.installed
	mkdir -p build
	PYTHONPATH=tests $(COMPILE) > build/compiled.jsonl
	PYTHONPATH=.venv-triton-3.6:tests $(COMPILE) >> build/compiled.jsonl
	echo "{\"launches\": [$$(paste -sd, build/compiled.jsonl)]}" > docs/benchmarks/compiled.json
	$(MAKE) docs

insights studies: install
	PATH="$(abspath $(BIN)):$$PATH" docs/benchmarks/$@.sh $(DATA) $(WORK)
	$(MAKE) docs

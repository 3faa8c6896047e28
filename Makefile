PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

DEMO := runs/demo
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: setup lint test test-all test-every test-torch test-gpu demo bench bench-gpu pictures models

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e '.[dev]'
	touch $@

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

PARALLEL := --numprocesses 2 --dist loadfile

test: lint
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest $(PARALLEL)

test-every: export PYTEST_ADDOPTS += --every-case

# Tests that kill processes or time them run last, with the machine to themselves. A failure in either part fails make.
test-all test-every: lint
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest -m 'not alone' $(PARALLEL); status=$$?; $(BIN)/pytest -m alone && exit $$status

# The parity tests on another torch, and perhaps another transformers: make test-torch TORCH=2.11.0 TRANSFORMERS=5.17.0
PARITY := tests/test_combinations.py tests/attention tests/simulated/test_fake_cuda.py \
	tests/features/tensor/test_sequence.py tests/release/test_stored.py
OTHER = .venv-torch-$(TORCH)

test-torch:
	$(if $(TORCH),,$(error give a version, as in make test-torch TORCH=2.11.0))
	test -x $(OTHER)/bin/python || $(PYTHON) -m venv $(OTHER)
	$(OTHER)/bin/python -m pip install torch==$(TORCH) $(if $(TRANSFORMERS),transformers==$(TRANSFORMERS)) \
		-e '.[quantize]' pytest pytest-timeout hypothesis
	$(OTHER)/bin/python -m pytest $(PARITY)

# Installs nothing, so that it runs on a GPU machine with no network. DEVICE=cpu runs the same tests without a GPU.
DEVICE := cuda
IN_PLACE = PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

# The benchmark runs even after a failed test, since time on a GPU is scarce. With ARGS, only the tests run.
test-gpu:
	FULLPIPE_TEST_DEVICE=$(DEVICE) $(IN_PLACE) -m pytest tests/gpu -ra --durations 5 \
		-W 'ignore:Unknown config option:pytest.PytestConfigWarning' $(ARGS); status=$$?; \
		$(if $(ARGS),,$(IN_PLACE) -m benchmarks.gpu --device $(DEVICE) &&) exit $$status

bench-gpu:
	$(IN_PLACE) -m benchmarks.gpu --device $(DEVICE) $(ARGS)

demo: setup
	rm -rf $(DEMO)
	$(BIN)/python examples/demo.py write $(DEMO)/python.txt
	$(BIN)/fullpipe train --model $(DEMO_MODEL) --data $(DEMO)/python.txt --out $(DEMO) \
		--pp 2 --schedule zbv --microbatches 4 --batch-size 4 --seq-len 128 --steps 20 --lr 7e-5 \
		--warmup 2 --decay cosine --decay-floor 0.5 --holdout 0.1 --eval-every 10
	$(BIN)/python examples/demo.py compare $(DEMO_MODEL) $(DEMO)/model

PICTURES := naive gpipe 1f1b interleaved zb1p zb2p zbv v-half v-min dualpipev auto
DRAW := $(BIN)/fullpipe simulate --pp 4 --microbatches 8 --force

pictures: setup
	for name in $(PICTURES); do $(DRAW) --schedule $$name --svg docs/images/$$name.svg >/dev/null || exit; done
	$(DRAW) --schedule 1f1b --head 6 --vocab-parallel --svg docs/images/vocabulary.svg >/dev/null
	$(DRAW) --schedule 1f1b --microbatches 2 --slices 4 --svg docs/images/slices.svg >/dev/null
	$(DRAW) --schedule 1f1b --schedule zbv --svg docs/images/readme.svg >/dev/null

$(READY)-bench: $(READY)
	$(BIN)/python -m pip install -c constraints.txt -e '.[bench]'
	touch $@

bench: $(READY)-bench
	$(BIN)/python -m benchmarks $(ARGS)

models: setup
	$(BIN)/python -m tests.architectures

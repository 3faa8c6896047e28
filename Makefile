PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

DEMO := runs/demo
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: setup lint test test-all test-every test-torch test-cuda test-gpu test-gpu-null demo bench bench-gpu pictures models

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
PARITY := tests/test_combinations.py tests/attention tests/features/tensor/test_sequence.py tests/release/test_stored.py
OTHER = .venv-torch-$(TORCH)

test-torch:
	$(if $(TORCH),,$(error give a version, as in make test-torch TORCH=2.11.0))
	test -x $(OTHER)/bin/python || $(PYTHON) -m venv $(OTHER)
	$(OTHER)/bin/python -m pip install torch==$(TORCH) $(if $(TRANSFORMERS),transformers==$(TRANSFORMERS)) \
		-e '.[quantize]' pytest pytest-timeout hypothesis
	$(OTHER)/bin/python -m pytest $(PARITY)

# The CUDA path without a GPU: torch's CUDA build, in a venv of its own, over the stand-in in tests/null_gpu.
CUDA_VENV := .venv-cuda
CUDA_PIP := $(CUDA_VENV)/bin/python -m pip install -c $(CUDA_VENV)/constraints.txt

$(CUDA_VENV)/.ready: pyproject.toml constraints.txt
	@test "$$(uname)" = Linux && command -v $(CXX) >/dev/null || { echo "make test-cuda needs Linux and a C++20" \
		"compiler, and no GPU or CUDA toolkit. On Debian or Ubuntu: apt-get install g++" >&2; exit 1; }
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	grep -v '^torch==' constraints.txt > $(CUDA_VENV)/constraints.txt
	$(CUDA_PIP) torch==2.14.1 -e '.[data,quantize,serve]' pytest pytest-timeout pytest-xdist hypothesis openai
	$(CUDA_PIP) --no-deps liger-kernel==0.8.7
	touch $@

test-cuda: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python -m pytest $(or $(ARGS),tests/cuda --numprocesses 2 --dist loadfile --durations 10)

# Installs nothing, so that it runs on a GPU machine with no network. DEVICE=cpu runs the same tests without a GPU.
DEVICE := cuda
IN_PLACE = PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

# The benchmarks run even after a failure, since time on a GPU is scarce. With ARGS, only the tests run.
test-gpu:
	FULLPIPE_TEST_DEVICE=$(DEVICE) $(IN_PLACE) -m tests.gpu $(ARGS); status=$$?; $(if $(ARGS),,\
		$(IN_PLACE) -m benchmarks.gpu --device $(DEVICE) --minutes 3 || status=$$?; \
		$(IN_PLACE) -m benchmarks.gpu_decoding --device $(DEVICE) || status=$$?;) exit $$status

# The tests of test-gpu on the null GPU, with values. They are sized for an H100, so this takes long.
test-gpu-null: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python -m pytest -p tests.cuda.conftest tests/gpu $(ARGS)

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

VENV ?= .venv
BIN := $(VENV)/bin
ROBUSTBENCH_VENV ?= .venv-robustbench

.PHONY: demo test test-slow test-robustbench lint gate examples wheel-check benchmark cuda

demo: $(VENV)/.installed
	$(BIN)/caabench evaluate --model demo --suite full

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

# The extra downgrades timm and gdown, so it has its own environment.
test-robustbench:
	$(MAKE) VENV=$(ROBUSTBENCH_VENV) $(ROBUSTBENCH_VENV)/.installed-dev $(ROBUSTBENCH_VENV)/.installed-robustbench
	$(ROBUSTBENCH_VENV)/bin/pytest tests/robustbench_extra tests/runtime/test_downloads.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The regression gate of docs/ci.md, on the demo model.
gate: $(VENV)/.installed
	rm -rf build/gate
	$(BIN)/caabench evaluate --model demo --suite semantic,full --attack strong --effort quick --out build/gate
	$(BIN)/caabench check build/gate --baseline .ci/demo-baseline.json --junit build/gate.xml

examples: $(VENV)/.installed-examples
	rm -rf build/examples
	mkdir -p build/examples
	cd build/examples && for script in $(abspath $(wildcard examples/*.py)); do $(abspath $(BIN))/python $$script || exit 1; done

# The wheel must carry the leaderboards, the bundled models and filters, and the page's template.
wheel-check: $(VENV)/.installed
	rm -rf build/wheel
	$(BIN)/pip install --quiet --no-deps --target build/wheel .
	cd build/wheel && $(abspath $(BIN))/python -m caabench rank --suite full
	cd build/wheel && $(abspath $(BIN))/python -m caabench evaluate --model demo --filter demo --limit 4 --attack random --out run
	cd build/wheel && $(abspath $(BIN))/python -m caabench report run --html page.html

benchmark: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/against_art.py $(ARGS)

# The tests and the benchmarks on a GPU. CUDA_PYTHON=python3 uses a host's own torch, and installs nothing.
CUDA_PYTHON ?= $(BIN)/python
cuda: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
cuda: $(if $(filter $(BIN)/python,$(CUDA_PYTHON)),$(VENV)/.installed-dev $(VENV)/.installed-bench)
	OMP_NUM_THREADS=1 $(CUDA_PYTHON) -m pytest --device cuda --numprocesses auto --maxprocesses 8 --dist worksteal
	$(CUDA_PYTHON) benchmarks/every_attack.py $(ARGS)
	$(CUDA_PYTHON) benchmarks/against_art.py $(ARGS)

$(VENV)/.installed: pyproject.toml .python-version
	@sh scripts/create-venv.sh $(VENV) $(PYTHON)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# Every target does its own set-up, in a virtual environment with the versions of constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := $(shell find csrc -type f)
C_SOURCES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-accuracy test-slow lint format sanitize notebooks check-dist

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

# Downloads SmolLM2-135M-Instruct, and fails if the default config has become less accurate.
test-accuracy: $(VENV)/.dev
	$(BIN)/python -m pytest -q -rP -m real_model tests/test_accuracy.py

# The tests that download a model or need many gigabytes.
test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m 'real_model or huge'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_SOURCES)

# The CPU kernels' parity suite under AddressSanitizer and UBSan.
sanitize: $(VENV)/.dev
	sh tests/native/sanitize.sh

# Their install cells are skipped, so this installs what those would.
notebooks: $(VENV)/.dev
	$(PIP) bitsandbytes 'dynquant-hf[gguf]'
	HF_HUB_DISABLE_PROGRESS_BARS=1 HF_DATASETS_DISABLE_PROGRESS_BARS=1 TQDM_DISABLE=1 \
	  $(BIN)/jupyter nbconvert --to notebook --execute --inplace --coalesce-streams \
	  --ExecutePreprocessor.record_timing=False notebooks/*.ipynb

# Installs the sdist, a wheel and a git URL outside the checkout, and runs the main job in each.
check-dist: $(VENV)/.dev
	DYNQUANT_BUILD_CUDA=OFF $(BIN)/python scripts/check_dist.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip

$(VENV)/.installed: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) | $(BIN)/python
	@echo "Installing the dependencies and compiling the kernels; this takes a few minutes."
	$(PIP) --editable .
	touch $@

# The package is installed by now, so naming it adds the extra without another build.
$(VENV)/.dev: $(VENV)/.installed
	$(PIP) 'dynquant-hf[dev]'
	touch $@

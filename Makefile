PYTHON ?= $(shell cat .python-version)
VENV ?= .venv
# The version that the tests run on. The package itself accepts a range.
TORCH ?= torch==2.16.0
BIN := $(VENV)/bin
# uv from PATH, or else a private copy that the rule below installs.
PRIVATE_UV := .uv/bin/uv
UV := $(or $(shell command -v uv),$(PRIVATE_UV))
# Trust the certificates that the system trusts, as pip does.
export UV_SYSTEM_CERTS ?= true

TABLES := $(basename $(notdir $(wildcard conf/table/*.yaml)))
FIGURES := $(basename $(notdir $(wildcard conf/figure/*.yaml)))
SETTINGS = $(if $(MODEL),"model=$$MODEL") $(if $(LIMIT),"limit=$$LIMIT") $(ARGS)
export MODEL LIMIT
# Many tests start Python in a subprocess, which is faster with cached bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile

.PHONY: demo lint test-fast test smoke readme bench gpu-check slurm-check study tables figures table1 table2 table3 $(TABLES) $(FIGURES)

demo: $(VENV)/.dev
	$(BIN)/cale-bench model=gpt2 dataset=demo method=cale_a,cale_r,early_exit decoder=greedy,cad $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-fast: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test: lint
	$(PYTEST) $(ARGS)

smoke: $(VENV)/.dev
	$(BIN)/python -m tests.e2e.smoke

readme: $(VENV)/.dev
	$(BIN)/python -m tests.e2e.readme

$(TABLES): $(VENV)/.dev
	$(BIN)/cale-bench table=$@ $(SETTINGS)

table1 table2 table3: table%: $(VENV)/.dev
	$(BIN)/cale-bench table=cale$*,dco$* $(SETTINGS)

tables: $(VENV)/.dev
	$(BIN)/cale-bench table=$$(echo $(TABLES) | tr ' ' ,) $(SETTINGS)

$(FIGURES): $(VENV)/.dev
	$(BIN)/cale-bench figure=$@ $(SETTINGS)

figures: $(VENV)/.dev
	$(BIN)/cale-bench figure=$$(echo $(FIGURES) | tr ' ' ,) $(SETTINGS)

bench: $(VENV)/.bench
	$(BIN)/python scripts/bench.py $(ARGS)

gpu-check: $(VENV)/.dev
	$(BIN)/python scripts/gpu_check.py $(ARGS)

slurm-check: $(VENV)/.dev
	$(BIN)/python scripts/slurm_check.py $(ARGS)

study: $(VENV)/.dev
	$(BIN)/python scripts/study.py $(ARGS)

# One stamp for each extra of pyproject.toml. --seed adds pip, so that `pip install` works in the environment.
$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --seed --allow-existing --python $(PYTHON) $(VENV)
	$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python "$(TORCH)" --editable ".[$*]"
	touch $@

$(PRIVATE_UV):
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

PEERS := $(VENV)-peers
BENCHMARKS ?= planner checkpoints three_axes language_model any_model trainer ragged race
RACE_ROUNDS ?= 11

# For everyday work: the core of each package, with no subprocesses and no simulated GPU.
FAST_TESTS := tests/config tests/plan tests/model tests/data tests/reporting \
	tests/distributed/test_p2p.py tests/distributed/test_topology.py \
	tests/runtime/test_checkpointing.py tests/runtime/test_gradients.py tests/runtime/test_schedules.py \
	tests/optim/test_schedulers.py tests/engine/test_engine.py tests/engine/test_evaluation.py
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-fast test-peers bench lint ruff simulator install

demo: $(INSTALLED)
	$(BIN)/stagewise demo

# The linters and the compiler each use one core.
test: $(INSTALLED)
	$(MAKE) --jobs 2 lint simulator
	$(PYTEST)

test-fast: ruff
	$(PYTEST) $(FAST_TESTS)

test-peers: $(PEERS)/.with-deepspeed
	$(PEERS)/bin/pytest tests/peers/test_against_deepspeed.py

bench: $(PEERS)/.with-deepspeed
	@failed=0; for name in $(BENCHMARKS); do echo "== $$name"; \
	options=$$(test $$name != race || echo --rounds $(RACE_ROUNDS)); \
	PATH="$(abspath $(PEERS))/bin:$$PATH" python benchmarks/$$name.py $$options || failed=1; done; exit $$failed

lint: ruff
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

ruff: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

simulator: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -c 'from support.gpus import build_simulator; build_simulator()'

install: $(INSTALLED)

$(INSTALLED): requirements-dev.txt pyproject.toml
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("stagewise needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --disable-pip-version-check -r requirements-dev.txt -e .
	touch $@

# A separate environment, so that the main one shows that nothing needs DeepSpeed.
$(PEERS)/.with-deepspeed: requirements-dev.txt pyproject.toml
	$(MAKE) install VENV=$(PEERS)
	$(PEERS)/bin/pip install --disable-pip-version-check deepspeed==0.20.3
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

PEERS := $(VENV)-peers
BENCHMARKS ?= planner checkpoints three_axes language_model race

.PHONY: demo test test-peers bench lint install

demo: $(INSTALLED)
	$(BIN)/stagewise demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-peers: $(PEERS)/.with-deepspeed
	$(PEERS)/bin/pytest tests/peers/test_against_deepspeed.py

bench: $(PEERS)/.with-deepspeed
	@failed=0; for name in $(BENCHMARKS); do echo "== $$name"; \
	PATH="$(abspath $(PEERS))/bin:$$PATH" python benchmarks/$$name.py || failed=1; done; exit $$failed

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: $(INSTALLED)

$(INSTALLED): requirements-dev.txt pyproject.toml
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("stagewise needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --disable-pip-version-check -r requirements-dev.txt -e .
	touch $@

# Apart from the tests' environment, which shows that nothing needs DeepSpeed.
$(PEERS)/.with-deepspeed: requirements-dev.txt pyproject.toml
	$(MAKE) install VENV=$(PEERS)
	$(PEERS)/bin/pip install --disable-pip-version-check deepspeed==0.20.3
	touch $@

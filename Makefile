# Every target does its own set-up, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Four workers keep two cores busy, since tests also wait. tests/conftest.py chooses the order.
PYTEST := $(BIN)/python -m pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder
# Metaflow wants a user name, which root and containers lack.
export METAFLOW_USER ?= $(or $(filter-out root,$(USER)),demo)

.PHONY: demo demo-aws lint test test-all test-gpu chaos bench

demo: $(VENV)/installed
	$(BIN)/python examples/digits_ddp.py --metadata local --datastore local run

demo-aws: $(VENV)/installed
	$(BIN)/metaflow multinode sandbox -- $(BIN)/python examples/digits_ddp.py run --with batch

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(VENV)/installed
	$(PYTEST) -m "not slow and not terraform"
	@echo "Left out: the slow tests and the Terraform checks. make test-all runs them."

test-all: $(VENV)/installed-workloads
	$(PYTEST)

test-gpu: $(VENV)/installed
	$(BIN)/python tests/prove_gpus.py

chaos: $(VENV)/installed
	PYTHONPATH=tests $(BIN)/python tests/chaos/chaos.py --rounds 200

bench: $(VENV)/installed-peers
	$(BIN)/python -m benchmarks --json bench.json $(BENCH)

$(VENV)/installed: setup.py requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable ".[sandbox]"
	$(BIN)/python -m compileall -q metaflow_extensions metaflow_multinode_sandbox
	touch $@

$(VENV)/installed-workloads: $(VENV)/installed requirements-workloads.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --requirement requirements-workloads.txt
	touch $@

# It sees the packages of $(VENV), so that all contenders run one torch, and changes none of them.
$(VENV)/installed-peers: $(VENV)/installed requirements-peers.txt
	$(BIN)/python -m venv $(VENV)/peers
	$(BIN)/python -c 'import site; print(site.getsitepackages()[0])' > "$$(echo $(VENV)/peers/lib/*/site-packages)/shared.pth"
	$(VENV)/peers/bin/pip install --quiet --requirement requirements-peers.txt
	touch $@

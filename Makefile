PYTHON ?= python3
# Another release than the one in constraints.txt: make test PYTHON=python3.13 TORCH=2.16.0
TORCH ?=
VENV ?= .venv$(if $(TORCH),-$(notdir $(PYTHON))-$(TORCH))
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet -c $(VENV)/constraints.txt

MOVING_TESTS := $(addprefix tests/test_,loans.py memory.py moves.py sharing_rule.py views.py)

COMPILED := $(subst /,.,$(basename $(wildcard memmap_rpc/*/*.pyx)))

.PHONY: demo test lint conformance soak sanitize allocators peers results install-check

demo: $(VENV)/installed
	@$(BIN)/memmap-rpc bench
	@echo
	$(BIN)/python examples/inplace.py

# Tests often wait for other processes, so four run at once even on two cores. They start
# thousands, each of which would compile its modules anew if it could not cache them.
test: $(VENV)/installed
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH=$(BIN):$$PATH cython-lint memmap_rpc/*/*.pyx memmap_rpc/*/*.pxd tests/*.pyx
	$(BIN)/mypy
	$(BIN)/stubtest --mypy-config-file pyproject.toml --ignore-missing-stub --ignore-disjoint-bases \
	  --allowlist tests/stubtest.txt --ignore-unused-allowlist $(COMPILED)
	$(BIN)/lint-imports

conformance: $(VENV)/installed
	$(BIN)/python tests/conformance.py $(ARGS)

soak: $(VENV)/installed
	$(BIN)/python tests/soak.py $(ARGS)

sanitize: $(VENV)/installed
	PYTHON=$(abspath $(BIN))/python tests/sanitize.sh $(ARGS)

# A move maps over memory that came from malloc. Debian: libjemalloc2 and libtcmalloc-minimal4.
# Glibc's has small pages here, and huge ones in `make test`.
allocators: $(VENV)/installed
	for library in libc.so.6 libjemalloc.so.2 libtcmalloc_minimal.so.4; do \
	  export GLIBC_TUNABLES= LD_PRELOAD=$$library; grep -q $$library /proc/self/maps && \
	  $(BIN)/python -m pytest --numprocesses 2 $(MOVING_TESTS) || exit 1; \
	done

peers: $(VENV)/installed
	$(INSTALL) -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/peers.py $(ARGS)

# Measures all that docs/performance.md quotes. Run it on a quiet machine with 12 GB of free memory.
RESULTS := benchmarks/results
BENCH := $(BIN)/memmap-rpc bench --seconds 1
results: $(VENV)/installed
	$(BENCH) --sizes 256,64K,1M,64M call send echo --json $(RESULTS)/rpc.json
	$(BENCH) inplace --json $(RESULTS)/inplace.json
	$(BENCH) serve --json $(RESULTS)/serve.json
	$(BENCH) lend holders --json $(RESULTS)/loans.json
	$(BENCH) train parallel replay weights collectives ddp --json $(RESULTS)/layers.json
	$(BENCH) collectives --world_size 4 --json $(RESULTS)/four-ranks.json
	$(BENCH) inplace --world_size 4 --json $(RESULTS)/readers.json
	$(BENCH) inplace --sizes 2GB --json $(RESULTS)/large.json
	$(BIN)/python benchmarks/load.py $(RESULTS)/load.json
	PYTHONPATH=tests $(BIN)/python benchmarks/hosts.py $(RESULTS)/hosts.json
	$(MAKE) peers ARGS="--json $(RESULTS)/peers.json"
	$(BIN)/python benchmarks/chart.py

install-check:
	PYTHON=$(PYTHON) tests/install_check.sh

$(VENV)/packages: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	sed '$(if $(TORCH),s/^torch==.*/torch==$(TORCH)/)' constraints.txt > $(VENV)/constraints.txt
	$(INSTALL) -e '.[dev]'
	touch $@ $(VENV)/installed

# Pip has compiled the core in place. This does so again once a source is newer.
$(VENV)/installed: $(wildcard memmap_rpc/*/*.pyx memmap_rpc/*/*.pxd memmap_rpc/*/*.h) | $(VENV)/packages
	@if [ -n "$$(find $^ -newer $@)" ]; then $(BIN)/python setup.py --quiet build_ext --inplace; fi
	@touch $@

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Processes that run tests side by side. Each needs a core and about 4 GiB.
TEST_WORKERS ?= 2
# A second environment, with the oldest torch and Ray that pyproject.toml allows.
FLOOR := .venv-floor
FLOOR_PINS := torch==2.11.0 torchvision==0.26.0 ray==2.55.0
FLOOR_TESTS := tests/learner tests/checkpoint tests/doctor tests/policies tests/release tests/cluster/test_ranks.py

.PHONY: install demo test test-full test-floor gpu-check lint assets docs pins

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "vla-rl needs Python 3.11 or newer. Name one with PYTHON=.")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[libero,metaworld,aloha,quantize,dev]'
	touch $@

demo: install
	$(BIN)/train-vla quickstart

assets: install .venv/var/openpi-client
	$(BIN)/python tests/support/fetch_libero_assets.py

# The server's tests use openpi's own client. It pins NumPy below 2, so it gets a folder of its own.
.venv/var/openpi-client: | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ openpi-client==0.1.2

test: assets
	$(BIN)/pytest --numprocesses $(TEST_WORKERS) -m 'not slow'

# ManiSkill's tests also need a Vulkan driver, and skip without one: see docs/maniskill.md.
# They get a process of their own, since lavapipe fails in one that has loaded EGL.
test-full: assets
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[maniskill]'
	$(BIN)/pytest --numprocesses $(TEST_WORKERS) --ignore tests/sim/test_maniskill.py
	$(BIN)/pytest tests/sim/test_maniskill.py
	$(MAKE) test-floor

$(FLOOR)/.installed: pyproject.toml constraints.txt Makefile | $(INSTALLED)
	$(BIN)/python -m venv $(FLOOR)
	grep -vE '^(torch|torchvision|ray)==' constraints.txt > $(FLOOR)/constraints.txt
	$(FLOOR)/bin/python -m pip install --quiet --constraint $(FLOOR)/constraints.txt \
	    --editable '.[libero,quantize]' $(FLOOR_PINS) hypothesis pytest pytest-xdist
	touch $@

# The quick tests that depend most on torch, then runs that resume on other ranks and under .venv's torch.
test-floor: $(FLOOR)/.installed
	$(FLOOR)/bin/pytest --numprocesses $(TEST_WORKERS) -m 'not slow' $(FLOOR_TESTS)
	OTHER_TORCH_PYTHON=$(abspath $(BIN))/python $(FLOOR)/bin/pytest --numprocesses $(TEST_WORKERS) -m slow \
	    -k 'resume' tests/cluster/test_ranks.py tests/checkpoint/test_torch_versions.py

# Needs no network, so it installs nothing. `make gpu-check BIN=DIR` uses the Python in another folder.
gpu-check:
	$(BIN)/python -m benchmarks.gpu_check

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the table of keys in docs/configuration.md from the schema.
docs: install
	$(BIN)/python -m tests.support.key_table

# Records what is installed as the tested versions. torch chooses its own CUDA packages for each platform.
pins:
	(echo '# The versions that the tests ran with. `make pins` rewrites this file.'; \
	 $(BIN)/python -m pip freeze --exclude-editable | grep -viE '^(nvidia|cuda|triton)') > constraints.txt

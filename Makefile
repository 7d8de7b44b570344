PYTHON ?= python3
# More options for install-gpu's pip, such as --dry-run, for pytest, the benchmark and the check.
PIP_FLAGS ?=
PYTEST_FLAGS ?=
BENCH_FLAGS ?=
GPU_CHECK_FLAGS ?=

INSTALLED := .venv/.installed
SGLANG := $(shell grep -o 'sglang==.*' setup.cfg)
# A leading ~ reaches make unexpanded from some shells.
GPU_HOME = $(patsubst ~/%,$(HOME)/%,$(PREFIX))
CHECK_PYTHON = $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	{ echo "hpc-rl needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12" >&2; exit 2; }
CHECK_FOR_SGLANG = $(PYTHON) -c 'import platform, sys; \
	glibc = [int(part) for part in (platform.libc_ver()[1] or "0").split(".")]; \
	sys.exit(sys.version_info >= (3, 14) or glibc < [2, 34])' || \
	{ echo "SGLang needs Python 3.11 to 3.13, and glibc 2.34 or later, which RHEL 8 lacks." \
		"Name another PYTHON, or use a container: see docs/clusters.md." >&2; exit 2; }
PYTEST = env -u PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
	.venv/bin/python -m pytest --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-quick bench lint install-gpu gpu-check

install: $(INSTALLED)

demo: $(INSTALLED)
	.venv/bin/hpc-rl run jobs/arithmetic.yaml

# Three files at a time: the tests of faults mostly wait.
test: $(INSTALLED)
	$(PYTEST) -n 3 $(PYTEST_FLAGS)

# No cluster, no SGLang and only one whole run. tests/conftest.py says which tests are slow.
test-quick: $(INSTALLED)
	$(PYTEST) -n 2 -m "not slow" $(PYTEST_FLAGS)

bench: $(INSTALLED)
	.venv/bin/python -m benchmarks.speed $(BENCH_FLAGS)

# It installs nothing, so that it runs on an offline node, and with a site's own torch.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(GPU_CHECK_FLAGS)

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Two environments, because SGLang pins its own torch.
install-gpu:
	@$(CHECK_PYTHON)
	@$(CHECK_FOR_SGLANG)
	@test -n "$(PREFIX)" || { echo "Name a folder that the compute nodes see: make install-gpu PREFIX=DIR" >&2; exit 2; }
	$(PYTHON) -m venv --upgrade-deps "$(GPU_HOME)/trainer"
	"$(GPU_HOME)/trainer/bin/python" -m pip install $(PIP_FLAGS) -c constraints.txt .
	$(PYTHON) -m venv --upgrade-deps "$(GPU_HOME)/sglang"
	"$(GPU_HOME)/sglang/bin/python" -m pip install $(PIP_FLAGS) "$(SGLANG)"
	@# NCCL refuses a peer of another release, and weights.via: broadcast joins the two environments.
	"$(GPU_HOME)/sglang/bin/python" -m pip freeze | grep '^nvidia-nccl-' | \
		xargs -r "$(GPU_HOME)/trainer/bin/python" -m pip install $(PIP_FLAGS) --no-deps
	@cd "$(GPU_HOME)" && printf '\nThe command is %s\nPut this in your job file or site profile:\n\nrollout:\n  python: %s\n' \
		"$$PWD/trainer/bin/hpc-rl" "$$PWD/sglang/bin/python"

$(INSTALLED): setup.cfg constraints.txt
	@$(CHECK_PYTHON)
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -c constraints.txt -e '.[dev]'
	touch $@

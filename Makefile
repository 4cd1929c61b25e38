PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Tests with several processes or a bucket run where loopback is the only network, or are skipped.
ISOLATED := sh tests/on_loopback.sh

.PHONY: train test test-slow test-long test-cloud test-pythons test-lowest test-installs portable lint docs manual cuda gpu gpu-rehearsal tpu wheel benchmark

train: $(VENV)/.installed
	$(BIN)/jaxrl-e2e train --env=CartPole-v1 --num_seeds=8

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow'

test-slow: $(VENV)/.installed-dev
	$(ISOLATED) $(BIN)/pytest -q -n 2 --dist worksteal -m 'slow and not cloud and not pythons and not long' $(ONLY)

test-long: $(VENV)/.installed-dev
	$(ISOLATED) $(BIN)/pytest -q -n 2 --dist worksteal -m long

test-cloud: $(VENV)/.installed-dev .s3/bin/minio
	$(ISOLATED) $(BIN)/pytest -q -n 2 --dist worksteal -m cloud

test-pythons: $(VENV)/.installed-dev .venv-unity/.installed .venv-gym/.installed
	$(ISOLATED) $(BIN)/pytest -q -n 2 --dist worksteal -m pythons

test-lowest: .venv-lowest/.installed
	sh tests/try_lowest.sh

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p jaxrl_e2e

docs: $(VENV)/.installed-dev
	for page in flags api notebook; do $(BIN)/python docs/write_$$page.py || exit; done

manual: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --noconftest tests/manual.py

# The real CUDA compiler, which needs no card.
cuda: .venv-cuda/.installed
	JAX_PLATFORMS=cpu .venv-cuda/bin/pytest -q -n 2 --dist worksteal --noconftest tests/cuda_compile.py

# It installs nothing, so it needs no network. BUILD.md says what must be there.
gpu:
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" \
		$(firstword $(wildcard .venv-cuda/bin/python) $(PYTHON)) benchmarks/gpu.py $(ONLY:%=--only=%)

gpu-rehearsal: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/gpu.py --rehearsal

# libtpu may ask a cloud metadata server as it starts, so it gets its own venv and no network.
tpu: .venv-tpu/.installed
	JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 unshare --map-root-user --net \
		.venv-tpu/bin/pytest -q --noconftest tests/tpu_compile.py

# The wheel is built from the sdist, and then trains outside the checkout.
wheel: $(VENV)/.installed-dev
	rm -rf dist
	$(BIN)/python -m build
	PYTHON=$(PYTHON) sh tests/try_install.sh $(CURDIR)/dist/*.whl

test-installs: wheel .venv-python3.11/bin/python .venv-python3.14/bin/python
	for version in 3.11 3.14; do for source in $(CURDIR)/dist/*.whl git+file://$(CURDIR); do \
		PYTHON=$(CURDIR)/.venv-python$$version/bin/python sh tests/try_install.sh $$source || exit; \
	done; done

portable: .venv-lowest/.installed
	for system in aarch64-apple-darwin x86_64-pc-windows-msvc; do \
		MACOSX_DEPLOYMENT_TARGET=14 .venv-lowest/bin/uv pip compile --quiet pyproject.toml \
			--extra export --extra planning --extra report --extra search --only-binary :all: \
			--python-platform $$system --python-version 3.12 >/dev/null || exit; \
	done

benchmark: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/run.py $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	touch $@ $(VENV)/.installed

.venv-tpu/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-tpu
	.venv-tpu/bin/python -m pip install --quiet -c constraints.txt -e '.[tpu,envpool]' pytest
	touch $@

.venv-cuda/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet -c constraints.txt -e '.[cuda,envpool,robotics]' pytest pytest-xdist
	touch $@

# Of each package that pyproject.toml names, the lowest version with a wheel for this Python.
.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --resolution lowest-direct \
		--only-binary :all: --no-binary jaxrl-e2e -e '.[export,planning,report,search]'
	touch $@

.venv-python%/bin/python:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-python$* --channel conda-forge python=$*

.s3/bin/minio:
	micromamba create --quiet --yes --prefix $(CURDIR)/.s3 --channel conda-forge minio-server

# Unity's client takes only Python 3.10.1 to 3.10.12.
.venv-unity/.installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=3.10.12 pip
	$(@D)/bin/python -m pip install --quiet mlagents-envs==1.1.0
	touch $@

.venv-gym/.installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=3.9 pip
	$(@D)/bin/python -m pip install --quiet gym==0.25.2 'numpy<2'
	touch $@

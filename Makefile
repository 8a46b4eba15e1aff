SHELL := bash
PYTHON ?= python3
GPU_FIGURES ?= runs/gpu
OFFRL_TEST_DATA ?= ../shared/data
TORCH := torch==2.13.0
BIN := .venv/bin
READY := .venv/.installed
VLLM := .venv-vllm
S3 := .venv-seaweedfs
PEERS := .venv-peers
# Imports take several times longer without cached bytecode, and every worker repeats them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo models browser test test-distributed test-kernels test-long test-vllm test-rehearsals test-real-job test-cluster test-install test-gpu schema lock lint bench bench-gpu

install: $(READY)

# torch goes first and alone, so that a machine that offers a CPU build gets it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/offrl demo

# The tests run offline, and skip what needs a model that could not be fetched.
models: install
	-$(BIN)/python tests/support/download.py

# The pages' tests skip without Chromium. This needs root, and Debian.
browser:
	command -v chromium chromium-browser || (apt-get update -qq && apt-get install --yes -qq --no-install-recommends chromium)

# The models are tiny, so two processes of one thread finish sooner than one of two.
test: models
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

test-distributed: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m 'distributed and not long'

test-kernels: install
	TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m 'kernels and not long' tests/models/kernels

test-cluster: install $(S3)/bin/weed
	bash tests/support/isolated.sh $(BIN)/pytest -q -m 'cluster and not long and not real_job'

test-long: models $(S3)/bin/weed
	bash tests/support/isolated.sh $(BIN)/pytest -q -m 'long and not kernels'
	TRITON_INTERPRET=1 bash tests/support/isolated.sh $(BIN)/pytest -q -m 'long and kernels'

test-install: install
	$(BIN)/pytest -q -m install

schema: install
	$(BIN)/python -m offrl.pipeline.job_schema > offrl/job.schema.json

$(S3)/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(S3) --channel conda-forge seaweedfs

lock: install
	$(BIN)/uv pip compile --quiet pyproject.toml cluster/requirements.in --extra train --python-version 3.11 \
		--constraints constraints.txt --python-platform x86_64-manylinux_2_36 \
		--no-header --no-annotate --output-file cluster/requirements.txt

test-vllm: $(VLLM)/.installed
	OMP_NUM_THREADS=1 $(VLLM)/bin/pytest -q -m 'vllm and not rehearsal' tests/models/test_vllm.py tests/pipeline/test_rehearsal.py

test-rehearsals: models $(VLLM)/.installed
	$(VLLM)/bin/pytest -q -m rehearsal tests/models/test_vllm.py tests/pipeline/test_rehearsal.py

test-real-job: models $(VLLM)/.installed $(S3)/bin/weed
	bash tests/support/isolated.sh $(VLLM)/bin/pytest -q -m real_job tests/pipeline/ray/test_gpu_cluster.py tests/pipeline/test_real_writers.py

$(VLLM)/.installed: .ci/install-vllm pyproject.toml constraints.txt
	PYTHON=$(PYTHON) bash .ci/install-vllm $(VLLM) $(TORCH)
	touch $@

# These two install and download nothing: any Python with torch and transformers will do.
test-gpu:
	mkdir -p $(GPU_FIGURES)
	set -o pipefail; $(PYTHON) -u -m pytest -v --durations=0 -m 'not long' $(ARGS) tests/models/test_gpu.py tests/models/kernels | tee $(GPU_FIGURES)/tests.txt

bench-gpu:
	$(PYTHON) -m benchmarks.gpu --out $(GPU_FIGURES)/bench.json $(ARGS)

bench: models $(VLLM)/.installed $(PEERS)/.installed
	@$(BIN)/python -m benchmarks.speed $(if $(wildcard $(OFFRL_TEST_DATA)/abcd),--data $(OFFRL_TEST_DATA)/abcd) $(ARGS)

$(PEERS)/.installed: constraints.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet $(TORCH)
	$(PEERS)/bin/pip install --quiet --constraint constraints.txt trl bert-score
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint cluster/Dockerfile
	$(BIN)/shellcheck cluster/slurm.sh .ci/run .ci/install-vllm tests/support/isolated.sh

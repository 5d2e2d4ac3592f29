PYTHON := .venv/bin/python
# One BLAS thread per process: the matrices are small and the work runs in parallel.
export OPENBLAS_NUM_THREADS := 1

.PHONY: demo test lint docs

demo: .venv/installed
	$(PYTHON) -m comparisons hmc

# Bad input runs a second time on interpreted kernels, which check every index.
test: .venv/installed
	$(PYTHON) -m pytest -n 2 --dist loadfile --no-loadscope-reorder
	NUMBA_DISABLE_JIT=1 $(PYTHON) -m pytest -k bad_

docs: .venv/installed
	$(PYTHON) -m sphinx --quiet --fail-on-warning --conf-dir docs . build/html

lint: .venv/installed
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# uv finds the Python of .python-version, or downloads it.
.venv/installed: pyproject.toml .python-version | .uv/bin/uv
	.uv/bin/uv venv --allow-existing .venv
	.uv/bin/uv pip install --python $(PYTHON) --compile-bytecode --editable ".[dev]"
	touch $@

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/python -m pip install --quiet uv

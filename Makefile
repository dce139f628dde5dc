PYTHON ?= python3.15
BIN := .venv/bin
BIOME := build/javascript/node_modules/.bin/biome
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: conformance languages demo test test-servers check benchmark chaos soak simulate

demo: .venv/package-installed
	$(BIN)/scaler demo

test: .venv/tools-installed
	tests/servers/install-stores.sh
	$(BIN)/pytest -m "not servers"

test-servers: .venv/tools-installed
	tests/servers/install-slurm.sh
	tests/servers/install-containers.sh
	tests/servers/install-browser.sh
	$(BIN)/pytest -m servers

check: .venv/tools-installed $(BIOME)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd src/scaler/monitor && $(CURDIR)/$(BIOME) check --error-on-warnings

benchmark: .venv/tools-installed languages
	tests/servers/install-stores.sh
	$(BIN)/python -m benchmarks

chaos: .venv/tools-installed
	$(BIN)/python -m tests.recovery.chaos

soak: .venv/tools-installed
	$(BIN)/python -m tests.recovery.soak

languages:
	conformance/install-toolchains.sh
	cmake -S languages/cpp -B build/cpp -DCMAKE_BUILD_TYPE=Release -DSCALER_BUILD_TESTS=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	cmake --build build/cpp --parallel 2
	cd languages/typescript && npm ci --no-audit --no-fund && npm run build

# For another implementation: make conformance OPTIONS="--worker-command ./my-worker", or "--scheduler tcp://HOST:PORT".
conformance: .venv/tools-installed languages
	clang-format --dry-run --Werror $$(find languages/cpp -name '*.?pp')
	clang-tidy --quiet -p build/cpp languages/cpp/src/*.cpp languages/cpp/examples/*.cpp
	ctest --test-dir build/cpp --output-on-failure
	cd languages/typescript && npm run check && npm test && PATH="$(abspath $(BIN)):$$PATH" npm run test:cluster
	$(BIN)/pytest conformance tests/languages/test_specification.py $(OPTIONS)

simulate: .venv/tools-installed
	$(BIN)/python -m benchmarks.scaling

.venv/package-installed: pyproject.toml constraints.txt
	.venv/bin/python -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || $(PYTHON) -m venv --clear .venv
	$(INSTALL) --editable .
	touch $@

.venv/tools-installed: .venv/package-installed
	$(INSTALL) --editable ".[all,dask,joblib,xarray]" --group dev
	touch $@

$(BIOME): Makefile
	npm install --silent --no-save --no-package-lock --prefix build/javascript @biomejs/biome@2.6.13
	touch $@

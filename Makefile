# Any Python from 3.11 to 3.13 will do: make test PYTHON=python3.12
PYTHON ?= $(firstword $(foreach name,python3.11 python3.12 python3.13 python3,$(shell $(name) -c '' 2>/dev/null && echo $(name))))
BIN := .venv/bin
# The theme's notice is about MkDocs 2, which pyproject.toml keeps out.
export NO_MKDOCS_2_WARNING := 1

.PHONY: demo test lint docs paper manual setup

demo: setup
	$(BIN)/python tutorials/pension_plans.py

# The two workers take a core each. More threads would only wait on one another.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

lint: manual
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict --site-dir build/site-unrun

# The site, in build/site, with each tutorial's output and figures.
docs: manual
	PATH="$(abspath $(BIN)):$$PATH" RUN_TUTORIALS=true PYTHONWARNINGS="ignore:IProgress not found" \
		$(BIN)/mkdocs build --strict

# The site's pages are laid out as the repository is, so that each link works in both.
manual: setup
	rm -rf build/manual && mkdir -p build/manual
	cp -R README.md CHANGELOG.md LICENSE docs tutorials build/manual

# The paper's experiments, in build/paper. For a minute's run without its procedure: make paper OPTIONS=--quick
paper: setup
	$(BIN)/python benchmarks/reproduce.py $(OPTIONS)

setup: .venv/installed

# Torch goes in first, at the version that the tests are run against.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

PYTHON ?= python3
# The pair that demur is tested with. Any pair within pyproject.toml's range should work.
TORCH ?= torch==2.14.1 torchvision==0.29.1
BIN = .venv/bin
LOWEST = .venv-lowest

.PHONY: install demo test test-slow lint lowest

install: .venv/installed

# Python compiles the few modules that are used when they are first imported. Compiling them all takes minutes.
INSTALL = $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet --no-compile $(TORCH) --editable

.venv/installed: pyproject.toml
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml
	$(INSTALL) ".[dev]"
	touch .venv/installed $@

demo: .venv/installed
	$(BIN)/demur demo --out demo --force

# The tests' networks are tiny, so two processes with a thread each beat one with two.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# `make test MARKS=` runs the slow tests too, in the same processes, so that they share their trained models.
MARKS ?= not slow

test: .venv/installed-dev
	$(PYTEST) -m "$(MARKS)"

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes @biomejs/biome@2.2.4 check

$(LOWEST)/installed: pyproject.toml scripts/lowest_versions.py
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python scripts/lowest_versions.py > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --no-compile --requirement $(LOWEST)/pins.txt --editable .
	touch $@

# Checks that pyproject.toml's lower bounds are true. Its own cache makes every step run on those versions.
# A small ResNet is exported too, because an exporter can take a transformer and still fail on batch norm.
lowest: $(LOWEST)/installed
	rm -rf $(LOWEST)/cache $(LOWEST)/demo $(LOWEST)/resnet
	$(LOWEST)/bin/demur --help > /dev/null
	$(LOWEST)/bin/demur demo --out $(LOWEST)/demo --cache $(LOWEST)/cache $(DEMO_FLAGS)
	$(LOWEST)/bin/demur export $(LOWEST)/demo/train/model --out $(LOWEST)/demo/model.onnx
	$(LOWEST)/bin/demur train $(LOWEST)/demo/synthetic-new-cases/cohort.csv --out $(LOWEST)/resnet \
		--cache $(LOWEST)/cache --set backbone=resnet10t --set weights=random --set crop.size=32 \
		--set method=finetune --set finetune.epochs=1 --set members=1 --set folds=2
	$(LOWEST)/bin/demur export $(LOWEST)/resnet/model --out $(LOWEST)/demo/resnet.onnx

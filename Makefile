# Every target builds .venv first if it is missing or older than pyproject.toml. ARGS is passed on to the program.
PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
RUN := $(BIN)/python run.py
READY := .venv/ready

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: $(shell sed -n 's/^\([a-z0-9_-]*\):.*\#\#.*/\1/p' Makefile)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9_%-]+:.*## / {printf "  %-20s %s\n", $$1, $$2}' Makefile

install: $(READY) ## Build .venv

# On Linux PyPI's torch brings gigabytes of CUDA, so a machine with no GPU gets the CPU build.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	@index=; \
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 \
		&& ! $(BIN)/pip index versions torch 2>/dev/null | grep -qF '$(TORCH)+cpu'; then \
		index='--index-url https://download.pytorch.org/whl/cpu'; \
	fi; \
	echo 'Installing PyTorch, then specdec'; \
	$(BIN)/pip install --quiet --disable-pip-version-check 'torch==$(TORCH)' $$index
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

.venv/bench: $(READY)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[bench]'
	@touch $@

demo: $(READY) ## t5-base, drafted by t5-small, translates 30 news sentences
	$(RUN) experiment=t5_ende $(ARGS)

toy: $(READY) ## Train and evaluate a tiny pair on a generated task, offline
	$(RUN) experiment=toy_verifier $(ARGS)
	$(RUN) experiment=toy_drafter $(ARGS)
	$(RUN) experiment=toy_eval $(ARGS)

multi30k: $(READY) ## The paper in small: train a verifier and its drafter on Multi30k, and evaluate them
	$(RUN) experiment=multi30k_ende_verifier $(ARGS)
	$(RUN) experiment=multi30k_ende_drafter $(ARGS)
	$(RUN) experiment=multi30k_ende_eval $(ARGS)

test: $(READY) ## Run the tests
	$(BIN)/pytest $(ARGS)

lint: $(READY) ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench ## Time specdec beside transformers and CTranslate2
	$(BIN)/python -m benchmarks.compare $(ARGS)

parity: $(READY) ## Check that t5-base and bart-large-cnn write the same ids as under transformers
	$(BIN)/python -m benchmarks.parity t5 $(ARGS)
	$(BIN)/python -m benchmarks.parity bart $(ARGS)

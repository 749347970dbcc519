BIN := .venv/bin
TRAINING_BIN := .venv-training/bin
# uv finds the Python that .python-version names, or downloads it.
# One in an activated .venv is not used, since setup replaces that directory.
UV := $(or $(filter-out $(CURDIR)/.venv%,$(shell command -v uv)),.venv-uv/bin/uv)

.PHONY: demo setup test lint bench setup-training test-training

demo: setup
	@$(BIN)/lipgate demo

setup: .venv/installed

# It runs outside this directory, where a version manager would refuse a .python-version that it lacks.
.venv-uv/bin/uv:
	cd / && python3 -m venv '$(CURDIR)/.venv-uv'
	.venv-uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml .python-version | $(UV)
	@echo 'Installing into .venv, which takes about a minute.'
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --python .venv $(PINS) --editable '.[devices,onnx,photo,senses,dev]'
	@touch $@

test: setup
	$(BIN)/pytest --numprocesses 3 --dist loadfile

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --exclude /training/ --follow-imports silent
	$(BIN)/lint-imports

# The benchmarks that need no recordings.
bench: setup
	$(BIN)/python benchmarks/comdet.py speed simulated --seeds 2
	for topic in link animate avatar appliance gateway; do $(BIN)/python benchmarks/$$topic.py || exit; done

setup-training: .venv-training/installed

.venv-training/installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear .venv-training
	$(UV) pip install --quiet --python .venv-training --editable '.[train,devices,dev]'
	@touch $@

test-training: setup-training
	$(TRAINING_BIN)/mypy
	$(TRAINING_BIN)/pytest --timeout 900 tests/training

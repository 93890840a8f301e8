PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test browser check constraints

demo: $(VENV)/runtime.stamp
	$(BIN)/fairdraw demo

# Waiting threads must sleep, or the two workers would spin against each other.
test: $(VENV)/dev.stamp browser
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

# Pages are tested in Chromium. Only root on Debian can be given it unasked; elsewhere they are skipped.
browser:
	@command -v chromium google-chrome >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq \
			&& apt-get install -qq --no-install-recommends chromium fonts-wqy-microhei >/dev/null; } \
		|| echo "Install Chromium to test the pages too."

check: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins whatever is installed, without the suffix that names one build of PyTorch.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/runtime.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/runtime.stamp

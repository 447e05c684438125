# Every target sets up .venv by itself.
PYTHON312 ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python) python3.12)
# PINS=lerobot or PINS=openpi gives an environment with that trainer's versions of what epireel needs.
# PINS=lowest has the lowest that pyproject.toml allows, and PINS=newest the newest for Python 3.12.
PYTHON ?= $(if $(filter lerobot newest,$(PINS)),$(PYTHON312),python3)
VENV ?= .venv$(PINS:%=-pins-%)
PIN_FILE := $(if $(filter lowest,$(PINS)),build/lowest.txt,$(patsubst %,tests/pins/%.txt,$(filter-out newest,$(PINS))))
OUT ?= store
STORE ?= store
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIN_FILE:%=--constraint %)
# The recipes read these from the environment, so spaces and quotes in paths are safe.
export SRC OUT STORE URI

.PHONY: help demo convert replay test test-all test-lerobot lint format docs bench tools which-python312 clean

help:
	@echo 'make demo                                   samples -> store -> windows -> replay'
	@echo 'make convert SRC=... [OUT=store] [ARGS=]    convert recordings'
	@echo 'make replay [STORE=store] [URI=] [ARGS=]    stream a store to the prefix server'
	@echo 'make test [PINS=lerobot|openpi|lowest|newest] | test-all | test-lerobot | lint | format | docs | bench [ARGS=] [LEROBOT=1] [FORGE=1]'

$(VENV)/.empty: pyproject.toml $(PIN_FILE)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "epireel needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.base: $(VENV)/.empty
	$(INSTALL) -e .
	@touch $@

build/lowest.txt: pyproject.toml
	@mkdir -p build
	grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+' $< | grep -v setuptools | sed 's/"//; s/>=/==/' | sort -u > $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.s3 $(VENV)/.gcs $(VENV)/.hub $(VENV)/.ray: $(VENV)/.%: $(VENV)/.empty
	$(INSTALL) -e '.[$*]'
	@touch $@ $(VENV)/.base

# One torch is pinned for the tests, so that they do not move with its releases.
$(VENV)/.test-all: $(VENV)/.test
	$(INSTALL) -e '.[test-all,notebook,s3,gcs,ray]' torch==2.13.0
	@touch $@

# openpi-client pins an old NumPy, and LeRobot needs Python 3.12, so each has an environment of its own.
.venv-openpi/.ready:
	$(PYTHON) -m venv .venv-openpi
	.venv-openpi/bin/python -m pip install --quiet openpi-client==0.1.2 typing_extensions
	@touch $@

which-python312:
	@echo $(PYTHON312)

.venv-lerobot/.ready:
	$(PYTHON312) -m venv .venv-lerobot
	.venv-lerobot/bin/python -m pip install --quiet 'lerobot[dataset,lancedb-convert]==0.7.1'
	@touch $@

# What LeRobot chose for itself is listed before epireel comes, so that a test can see that none of it moved.
.venv-lerobot/chosen.txt: .venv-lerobot/.ready
	.venv-lerobot/bin/python -m pip install --quiet 'lerobot[training]==0.7.1'
	.venv-lerobot/bin/python -m pip freeze --exclude epireel > $@.new
	@mv $@.new $@

.venv-lerobot/.epireel: .venv-lerobot/chosen.txt pyproject.toml
	.venv-lerobot/bin/python -m pip install --quiet -e .
	@touch $@

# The release nearest to the commit that openpi pins, with openpi's `datasets`. It borrows torch and the rest from above.
.venv-lerobot-v2/.ready: .venv-lerobot/.ready
	$(PYTHON312) -m venv .venv-lerobot-v2
	echo "$(CURDIR)/.venv-lerobot/lib/python3.12/site-packages" > .venv-lerobot-v2/lib/python3.12/site-packages/borrowed.pth
	.venv-lerobot-v2/bin/python -m pip install --quiet --no-warn-conflicts datasets==3.6.0 huggingface_hub==0.34.4
	.venv-lerobot-v2/bin/python -m pip install --quiet --no-warn-conflicts --no-deps lerobot==0.3.2
	@touch $@

# The peer of the benchmarks of bags and RLDS. It brings TensorFlow, which failed under Python 3.12.
.venv-forge/.ready:
	$(PYTHON) -m venv .venv-forge
	.venv-forge/bin/python -m pip install --quiet 'forge-robotics[mcap,rlds,lerobot,video]==0.2.0' opencv-python-headless pillow pandas importlib_resources
	@touch $@

# The S3 server of the heavy tests and the benchmark, and rclone to copy a store with.
tools: build/tools/bin/weed
build/tools/bin/weed:
	@command -v micromamba >/dev/null || { echo 'This needs micromamba: https://mamba.readthedocs.io' >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/build/tools" --override-channels -c conda-forge seaweedfs rclone

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py demo

# A URL brings the extra that reads it.
extra = $(if $(filter $(1)://%,$(value SRC) $(value OUT)),$(VENV)/.$(2))
convert: $(VENV)/.base $(call extra,hf,hub) $(call extra,s3,s3) $(call extra,gs,gcs)
	@test -n "$$SRC" || { echo 'Say what to convert: make convert SRC=path/to/recordings' >&2; exit 2; }
	@$(BIN)/epireel convert "$$SRC" --out "$$OUT" $(ARGS)

replay: $(VENV)/.base
	@$(BIN)/epireel replay "$$STORE" $${URI:+--uri "$$URI"} $(ARGS)

# The tests start hundreds of processes, each of which would compile the source again.
test test-all test-lerobot: export PYTHONDONTWRITEBYTECODE =

# With PINS, only the tests that depend on a library's version run.
test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m '$(if $(PINS),pins and )not heavy and not lerobot' $(ARGS)

test-all: $(VENV)/.test-all .venv-openpi/.ready tools
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-lerobot: $(VENV)/.test .venv-lerobot/.epireel .venv-lerobot-v2/.ready
	$(BIN)/python -m pytest -q -m lerobot $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p epireel

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

docs: $(VENV)/.base
	$(BIN)/python docs/make_reference.py

bench: $(VENV)/.test-all tools $(if $(LEROBOT),.venv-lerobot/.epireel) $(if $(FORGE),.venv-forge/.ready)
	$(if $(LEROBOT),$(INSTALL) lerobot-doctor==0.2.0)
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf build dist demo *.egg-info .mypy_cache .pytest_cache .ruff_cache

UV_VERSION := 0.14.1
# Any version: it only installs uv, which then finds or downloads the Python in .python-version.
PYTHON ?= python3
UV_DIRECTORY := .uv/$(UV_VERSION)
# A uv inside .venv does not count, since replacing .venv would delete it.
LOCAL_UV := $(if $(shell command -v uv | grep -vF /.venv/),,$(UV_DIRECTORY)/bin/uv)
UV := $(or $(LOCAL_UV),uv)
# Python normally caches bytecode on import. Where that is disabled, compile it once here.
INSTALL := $(UV) pip install --quiet --python .venv $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode)
# A torch build such as 2.16.0+cu126 pins its own GPU libraries, which conflict with the lock's.
CUSTOM_TORCH = $(wildcard .venv/lib/*/site-packages/torch-*+*.dist-info)
PRINT_PINS = $(if $(CUSTOM_TORCH),grep -vE '^(cuda-|nvidia-|triton==)',cat) requirements.txt
VENV_ENTRIES := bin|etc|include|lib|lib64|man|share|pyvenv.cfg|installed|CACHEDIR.TAG|.gitignore|.lock|.DS_Store
# DVC runs each stage with the first `python` on the path.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: all venv
all: venv
	.venv/bin/dvc repro
	@echo "Next: source .venv/bin/activate"

# With `-e .` on the command line, uv would rebuild the project and query the index on every run.
venv: $(LOCAL_UV)
	@test -e .git || git rev-parse --git-dir >/dev/null 2>&1 || git init --quiet
	@version=$$(cat .python-version); \
	.venv/bin/python --version 2>/dev/null | grep -qF "Python $$version." && exit; \
	if test -L .venv || ls -A .venv 2>/dev/null | grep -qvxE '$(VENV_ENTRIES)' \
		|| { test ! -f .venv/pyvenv.cfg && find .venv -type f 2>/dev/null | grep -q .; }; then \
		echo "error: .venv lacks Python $$version, and is a symlink or holds files that are not" \
			"part of a venv. Move or delete it, then run make again." >&2; \
		exit 1; \
	fi; \
	echo "Creating .venv with Python $$version. The first installation downloads about 3 GB."; \
	$(UV) venv --quiet --clear --relocatable --python "$$version" .venv
	@{ echo '-e .'; $(PRINT_PINS); } | $(INSTALL) --requirements -

# Debian packages ensurepip and pip separately, so either will do. It runs outside the project,
# where pyenv's python3 does not fail for lack of the version in .python-version.
$(UV_DIRECTORY)/bin/uv:
	@target="$$PWD/$(UV_DIRECTORY)"; cd /; \
	install="-m pip install --quiet --disable-pip-version-check --ignore-requires-python uv==$(UV_VERSION)"; \
	if $(PYTHON) -m venv --clear "$$target" >/dev/null 2>&1; then "$$target/bin/python" $$install; \
	else $(PYTHON) $$install --upgrade --target "$$target"; fi || { \
		echo "error: $(PYTHON) could not install uv $(UV_VERSION). Put uv on PATH or, on Debian and" \
			"Ubuntu, install python3-venv. Then run make again." >&2; \
		exit 1; \
	}

-include tests/test.mk

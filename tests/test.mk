# Separate from the Makefile, which `steadfit init` also copies to projects without these tests.
COMPILE = $(UV) pip compile --quiet --universal --python-version $(shell cat .python-version) \
	--annotation-style line --custom-compile-command "make lock" $(if $(UPGRADE),--upgrade)

.PHONY: test-tools test browser lint lint-js lock
test-tools: venv
	$(INSTALL) --requirements tests/requirements.txt

test: test-tools
	.venv/bin/python -m pytest -n 2 --dist worksteal -rfEs

browser: test-tools
	.venv/bin/playwright install --with-deps chromium

lint: venv lint-js
	$(INSTALL) --requirements .ci/requirements.txt
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

# Needs Node.js 26. Biome pins its only dependency exactly, so there is no lock file.
lint-js:
	npm install --prefix .ci --no-package-lock --no-audit --no-fund
	.ci/node_modules/.bin/biome lint --config-path .ci/biome.json --error-on-warnings \
		steadfit/review/static/*.js steadfit/runtime/serving/page.html

# Keeps the existing pins where it can. `make lock UPGRADE=1` takes the latest releases.
lock: $(LOCAL_UV)
	$(COMPILE) pyproject.toml --group venv --output-file requirements.txt
	$(COMPILE) --group test --constraints requirements.txt --output-file tests/requirements.txt
	$(COMPILE) --group lint --constraints requirements.txt --constraints tests/requirements.txt \
		--output-file .ci/requirements.txt

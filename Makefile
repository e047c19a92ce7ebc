# Each target sets up what it needs, in a venv of its own.
PYTHON ?= python3
PIP = -m pip install --quiet --constraint constraints.txt
OLDEST_DATASETS = 4.0.0
EVERY_DATASETS = 4.0 4.1 4.2 4.3 4.4 4.5 4.6 4.7 4.8 5.1 5.2
VERSION_TESTS = tests/hf tests/compat tests/test_fixtures.py tests/stages/test_tokenizers_1.py
export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: demo test lint test-oldest test-versions test-heavy test-nodes bench

demo: .venv/base  ## make demo ARGS="--dataset NAME_OR_FILES"
	.venv/bin/python examples/demo.py $(ARGS)

test: .venv/test
	.venv/bin/python -m pytest -q -n 3 $(ARGS)

lint: .venv/test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-oldest: .venv-oldest/test
	.venv-oldest/bin/python -m pytest -q -n 2 $(or $(ARGS),$(VERSION_TESTS))

test-versions: .venv-versions/base  ## the last patch of each minor release of datasets
	for version in $(EVERY_DATASETS); do \
		.venv-versions/bin/python $(PIP) --editable ".[test]" "datasets==$$version.*" && \
		.venv-versions/bin/python -m pytest -q -n 2 $(or $(ARGS),$(VERSION_TESTS)) || exit; \
	done

test-heavy: .venv/heavy
	PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/python -m pytest -q -m heavy $(ARGS)

test-nodes: .venv/test  ## needs root and iproute2
	.venv/bin/python -m pytest -q -rsP -m nodes tests/test_nodes.py $(ARGS)

bench: .venv-bench/peers  ## make bench ARGS="resume field"
	.venv-bench/bin/python -m benchmarks $(ARGS)

.PRECIOUS: %/base
%/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/python $(PIP) --editable .
	touch $@

.venv/test: .venv/base
	.venv/bin/python $(PIP) --editable ".[test,test-s3,gcs,trainer,lint]"
	@# Tests reach loopback only, so the one tokenizer that they use is fetched here.
	.venv/bin/hf download openai-community/gpt2 tokenizer.json || echo "No gpt2 tokenizer: the TRL tests will be skipped."
	touch $@

.venv/heavy: .venv/test tests/integrations/torchtitan-no-deps.txt
	DS_ACCELERATOR=cpu .venv/bin/python $(PIP) --editable ".[test-heavy]"
	.venv/bin/python $(PIP) --no-deps -r tests/integrations/torchtitan-no-deps.txt
	touch $@

.venv-oldest/test: .venv-oldest/base
	.venv-oldest/bin/python $(PIP) --editable ".[test]" datasets==$(OLDEST_DATASETS) "tokenizers>=1"
	touch $@

.venv-bench/peers: .venv-bench/base $(wildcard benchmarks/peers/*.txt)
	.venv-bench/bin/python $(PIP) --editable ".[test,trainer]" matplotlib orjson psutil -r benchmarks/peers/requirements.txt
	.venv-bench/bin/python $(PIP) --no-deps -r benchmarks/peers/requirements-no-deps.txt
	touch $@

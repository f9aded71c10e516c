# Every target sets up what it needs. Pass flags with ARGS, as in `make run ARGS="--workers 2"`.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# The tests start thousands of processes, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(BIN):$(CURDIR)/.tools/bin:$(PATH)

# $(call debian,PROGRAM...): install the first one's Debian package if none is on PATH and we may.
debian = for program in $(1); do command -v $$program >/dev/null && exit 0; done; \
	if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $(firstword $(1)) >/dev/null; \
	fi || echo "could not install $(firstword $(1))" >&2

.PHONY: run test test-all test-third-party test-agents test-gpu lint chaos bench
.PHONY: redis curl haproxy openssl npm ip

# After Ctrl-C the server exits with 130, which make would report as an error. So a shell waits for
# it and exits with 0 instead. make sends SIGTERM only to that shell, which has to pass it on.
run: .venv/runtime redis
	@stop() { kill $$server 2>/dev/null; wait $$server 2>/dev/null; }; \
	trap 'stop; exit 0' INT; \
	trap 'stop; exit $$?' TERM QUIT; \
	$(BIN)/tidegate serve $(ARGS) & server=$$!; \
	wait $$server

# Most tests wait more than they compute, so there are more pytest processes than cores. A file stays
# in one of them, since its tests may share a fleet.
JOBS ?= 4
PARALLEL = --numprocesses $(JOBS) --dist loadfile
# Ignored by folder rather than by marker, because their imports take seconds.
OUR_TESTS = $(BIN)/pytest --ignore tests/third_party --ignore tests/gpu

test: .venv/dev redis openssl curl
	$(OUR_TESTS) $(PARALLEL) -m 'not slow and not alone' --durations 10 $(ARGS)

test-all: .venv/dev redis openssl curl haproxy
	@failed=; \
	$(MAKE) --no-print-directory test || failed="$$failed quick"; \
	$(OUR_TESTS) $(PARALLEL) -m 'slow and not alone' --durations 20 $(ARGS) || failed="$$failed slow"; \
	$(OUR_TESTS) -m alone --durations 10 $(ARGS) || failed="$$failed alone"; \
	test -z "$$failed" || { echo "These runs had failures:$$failed" >&2; exit 1; }

# Other people's programs against a real fleet: the pinned releases, or with NEWEST=1 the newest TRL,
# verifiers and agents. ARGS leaves the agents out. VLLM_URL, a server that is running, or VLLM_COMMAND,
# which starts one, runs the sidecar's tests on a real vLLM instead: see docs/status.md.
test-third-party: .venv/dev redis
ifneq ($(VLLM_URL)$(VLLM_COMMAND),)
	$(BIN)/pytest tests/engine_worker/backends/vllm/test_fleet.py --timeout 900 $(ARGS)
else ifdef NEWEST
	rm -rf .venv/newest-trl
	$(BIN)/pip install --quiet --no-deps --target .venv/newest-trl trl
	PYTHONPATH=$(CURDIR)/.venv/newest-trl NEWEST_VERIFIERS=1 \
		$(BIN)/pytest $(PARALLEL) tests/third_party/test_trl*.py tests/third_party/test_verifiers.py $(ARGS)
	$(if $(ARGS),,$(MAKE) --no-print-directory test-agents)
else
	$(BIN)/pytest $(PARALLEL) tests/third_party --ignore $(AGENTS) $(ARGS)
	$(if $(ARGS),,$(MAKE) --no-print-directory test-agents)
endif

AGENTS = tests/third_party/agents
AGENTS_FOLDER = .venv/$(if $(NEWEST),newest-)agents
NPM_FLAGS = --ignore-scripts --no-audit --no-fund --loglevel error
NEWEST_AGENTS = $(addsuffix @latest,@openai/codex @anthropic-ai/claude-code ai @ai-sdk/openai @ai-sdk/anthropic zod)

# Codex, Claude Code and the AI SDK. They and their fleet get a network with nothing but loopback.
test-agents: .venv/dev $(AGENTS_FOLDER)/installed redis ip
	AGENTS_FOLDER=$(CURDIR)/$(AGENTS_FOLDER) unshare --map-root-user --net \
		sh -c 'ip link set lo up && exec "$$@"' sh $(BIN)/pytest $(AGENTS) $(ARGS)

.venv/agents/installed: $(AGENTS)/package.json $(AGENTS)/package-lock.json | npm
	mkdir -p $(@D)
	cp $^ $(@D)
	npm ci --prefix $(@D) $(NPM_FLAGS)
	touch $@

# It leaves no file of this name, so it asks for the newest each time.
.venv/newest-agents/installed: | npm
	mkdir -p $(@D)
	npm install --prefix $(@D) --save-exact $(NPM_FLAGS) $(NEWEST_AGENTS)

test-gpu: .venv/dev redis
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'there is no CUDA device'"
	$(BIN)/pytest -m gpu tests/gpu $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/dev redis haproxy
	$(BIN)/python -m loadtest.chaos $(ARGS)

bench: .venv/dev redis haproxy
	$(BIN)/python -m loadtest.bench $(ARGS)

redis:
	@$(call debian,redis-server valkey-server)

ip:
	@$(call debian,iproute2 ip)

curl haproxy openssl npm:
	@$(call debian,$@)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed; set PYTHON")'
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@ .venv/runtime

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

.PHONY: run test test-programs test-faults test-compatibility test-trainers test-agents test-families test-sharing test-deterministic test-deploy test-dependencies test-lowest test-newest test-newest-trainers lint chaos bench test-gpu test-vllm redis haproxy openssl

# After Ctrl-C the server exits with 130, which make would report as an error. So a shell waits for
# it and exits with 0 instead. make sends SIGTERM only to that shell, which has to pass it on.
run: .venv/runtime redis
	@stop() { kill $$server 2>/dev/null; wait $$server 2>/dev/null; }; \
	trap 'stop; exit 0' INT; \
	trap 'stop; exit $$?' TERM QUIT; \
	$(BIN)/tidegate serve $(ARGS) & server=$$!; \
	wait $$server

PROGRAM_TESTS := tests/gateway/cli tests/tidegate/trainer tests/engine_worker/backends/vllm

test: .venv/dev redis openssl
	$(BIN)/pytest $(addprefix --ignore tests/,agents compatibility dependencies deterministic families faults helm loadtest sharing trainers) \
		$(addprefix --ignore ,$(PROGRAM_TESTS)) $(ARGS)

# The `tidegate` command, the trainer's client and the vLLM sidecar, which start many processes.
test-programs: .venv/dev redis
	$(BIN)/pytest $(PROGRAM_TESTS) $(ARGS)

# Bursts, slow links and a failing Redis, which take their time.
test-faults: .venv/dev redis
	$(BIN)/pytest tests/end_to_end/faults $(ARGS)

# This code beside the last release, which is installed from the git history.
test-compatibility: .venv/dev redis
	$(BIN)/pytest tests/compatibility $(ARGS)

# Other people's trainers, against a real fleet.
test-trainers: .venv/dev redis
	$(BIN)/pytest tests/trainers $(ARGS)

# The OpenAI and Anthropic SDKs and agent frameworks, against a real fleet.
test-agents: .venv/dev redis
	$(BIN)/pytest tests/agents $(ARGS)

# The model families that run on transformers' code.
test-families: .venv/dev redis
	$(BIN)/pytest tests/engine_worker/torch_engine/families $(ARGS)

# Several callers on one fleet: keys, shares, moves, timings and traces.
test-sharing: .venv/dev redis
	$(BIN)/pytest tests/sharing $(ARGS)

# --deterministic: the same bits in every batch, and on every worker.
test-deterministic: .venv/dev redis
	$(BIN)/pytest tests/engine_worker/torch_engine/deterministic $(ARGS)

# The chart and the load tests, which need more programs.
test-deploy: .venv/dev redis haproxy
	$(BIN)/pytest tests/helm tests/loadtest $(ARGS)

# A short run on the lowest dependencies that pyproject.toml allows, and one on the newest. Both borrow
# .venv's torch, unless OWN_TORCH=1 has them download theirs.
test-dependencies: test-lowest test-newest

test-lowest test-newest: test-%: .venv/dev redis
	$(BIN)/python -m tests.dependencies.environment $* .venv/$* $(if $(OWN_TORCH),--own-torch)
	.venv/$*/bin/pytest tests/dependencies tests/tidegate/runtime/test_server.py $(ARGS)

# The trainers' recipes on the newest releases of TRL and verifiers, where test-trainers has the pinned ones.
NEWEST_TRAINER_TESTS := tests/trainers/test_trl*.py tests/trainers/test_verifiers.py
test-newest-trainers: .venv/dev redis
	rm -rf .venv/newest-trl
	$(BIN)/pip install --quiet --no-deps --target .venv/newest-trl trl
	PYTHONPATH=$(CURDIR)/.venv/newest-trl NEWEST_VERIFIERS=1 \
		$(BIN)/pytest $(NEWEST_TRAINER_TESTS) $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/dev redis haproxy
	$(BIN)/python -m loadtest.chaos $(ARGS)

bench: .venv/dev redis haproxy
	$(BIN)/python -m loadtest.bench $(ARGS)

test-gpu: .venv/dev redis
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'there is no CUDA device'"
	$(BIN)/pytest -m gpu $(ARGS)

# Takes VLLM_URL, a server that is running, or VLLM_COMMAND, which starts one: see docs/vllm.md.
test-vllm: .venv/dev redis
	@test -n "$$VLLM_URL$$VLLM_COMMAND" || { echo "set VLLM_URL or VLLM_COMMAND" >&2; exit 2; }
	$(BIN)/pytest tests/engine_worker/backends/vllm/test_fleet.py --timeout 900 $(ARGS)

redis:
	@$(call debian,redis-server valkey-server)

haproxy:
	@$(call debian,haproxy)

openssl:
	@$(call debian,openssl)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed; set PYTHON")'
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@ .venv/runtime

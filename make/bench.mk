.PHONY: bench-train bench-model bench-host compile-kernels report-picture

CHROMIUM ?= chromium
NEMO := build/nemo

# NeMo's pins conflict with ours, so it goes into a folder of its own, without its dependencies.
bench-train: $(VENV)/.installed
	test -d $(NEMO)/nemo_automodel || $(BIN)/python -m pip install -q --no-deps --target $(NEMO) nemo-automodel==0.7.0
	PYTHONPATH=$(NEMO) $(BIN)/python -m benchmarks.train_step

# The fused kernels are priced through their own launch code, which imports Triton.
bench-model: $(VENV)/.triton-installed
	$(BIN)/python -m benchmarks.cost.efficiencies
	$(BIN)/python -m benchmarks.cost.model

bench-host: $(VENV)/.installed
	$(BIN)/python -m benchmarks.host

# The README's picture: the top of the quickstart's report. It shows a speedup, so use an idle machine.
report-picture: run
	$(CHROMIUM) --headless --hide-scrollbars --window-size=1100,605 --screenshot=docs/report.png runs/quickstart/report.html

# CUDA builds of torch bring a Triton of their own, which pip then leaves as it is.
$(VENV)/.triton-installed: $(VENV)/.installed
	$(BIN)/python -m pip install -q -c constraints.txt triton
	touch $@

# The Tritons of the oldest supported torch (2.11) and of the pinned one (2.13). A tile may fit under one only.
TRITONS := 3.6.0 3.7.1

build/triton-%/.installed: | $(VENV)/.installed
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(@D) triton==$*
	touch $@

# JOBS=8 compiles the architectures and types side by side. ARGS narrows the work, as in ARGS=kimi-k2.5.
compile-kernels: $(VENV)/.installed $(TRITONS:%=build/triton-%/.installed)
	status=0; for version in $(TRITONS); do \
		PYTHONPATH=build/triton-$$version $(BIN)/python -m benchmarks.cost.compile_kernels $(ARGS) --jobs $(or $(JOBS),1) || status=1; \
	done; exit $$status

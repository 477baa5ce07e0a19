.PHONY: bench-train

NEMO := build/nemo

# NeMo's pins conflict with ours, so it goes into a folder of its own, without its dependencies.
bench-train: $(VENV)/.installed
	test -d $(NEMO)/nemo_automodel || $(BIN)/python -m pip install -q --no-deps --target $(NEMO) nemo-automodel==0.7.0
	PYTHONPATH=$(NEMO) $(BIN)/python -m benchmarks.train_step

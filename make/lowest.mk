# Runs the main job with the lowest versions that pyproject.toml allows. Apart from `make test-slow`, because
# its environment needs the package index and, on Linux, a CUDA build of torch of several GB.
.PHONY: test-lowest

test-lowest: $(VENV)/.dev-installed
	INSTALL_LOWEST=1 $(BIN)/pytest -q -m slow tests/cli/test_lowest_versions.py

"""Where training gets its features: the store, a rolling window, or the target itself."""

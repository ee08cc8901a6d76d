"""Keep what does not fit the budget in files or in host memory. Every tensor stays valid."""

"""Call stacks as folded text and as a flame graph. `measure` is "gpu" or "cpu"."""

"""What is known of other people's code: names/causes.toml, where a trace shows its signs, and its kernels."""

"""What is known of other people's code: names/causes.toml, and where a trace shows its signs."""

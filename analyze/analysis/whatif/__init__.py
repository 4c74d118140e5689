"""The step after changes that the user names."""

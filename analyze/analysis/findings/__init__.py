"""The ranked list of what to fix."""

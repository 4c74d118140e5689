"""The causes, by topic. Every module here is discovered."""

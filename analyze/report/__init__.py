"""The report object that every output draws on, and what its tables and columns mean."""

"""Every output format. Each draws on the report object alone."""

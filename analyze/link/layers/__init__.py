"""Which layer work belongs to when module paths do not say."""

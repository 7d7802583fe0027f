"""Which modules are packed, and at which widths."""

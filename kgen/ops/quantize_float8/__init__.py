"""Dynamic scaling to float8."""

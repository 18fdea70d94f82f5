"""The rotary embedding of queries and keys, which `kgen.patch` puts into models."""

"""Jinja templates and their renderer."""

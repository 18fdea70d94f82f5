"""Operators: functions of tensors with several variants, and all that is derived from their definitions."""

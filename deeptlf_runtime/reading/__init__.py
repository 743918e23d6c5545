"""Any table to columns, and columns to a model's matrix."""

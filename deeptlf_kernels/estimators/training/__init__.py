"""The training loop that all estimators share, with its losses and batches."""

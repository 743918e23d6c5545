"""The networks inside the estimators."""

"""The scikit-learn layer, and tables to tensors."""

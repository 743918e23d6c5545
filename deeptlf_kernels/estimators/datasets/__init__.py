"""`fit_dataset`: a fit to more rows than memory holds."""

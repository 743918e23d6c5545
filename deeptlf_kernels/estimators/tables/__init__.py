"""From a raw table and its targets to arrays. Knows no network and no estimator."""

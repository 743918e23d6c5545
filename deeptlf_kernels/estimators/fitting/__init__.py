"""What happens before and around training: folds, boosting, priors and the blend."""

"""The events and folds of checkpoints, knowledge and the bridge."""

"""Objectives: a user's own loss, from log-probabilities or a classifier's scores."""

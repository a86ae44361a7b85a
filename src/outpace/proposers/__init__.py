"""Private. What chooses the candidates of `optimize`: the Bayesian search and a language model."""

"""Private. What is known before a search: the mechanism catalogue, priors, and earlier searches."""

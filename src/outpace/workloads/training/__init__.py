"""Private. Training jobs: audits, timed pairs and the judge that orders them."""

"""Private. The five stages: init, doctor, search, report, apply."""

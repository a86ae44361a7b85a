"""Private. How each kind of work is run, and what evidence it gives."""

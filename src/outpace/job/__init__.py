"""Private. What the user's job is: its command, its settings and how each is passed."""

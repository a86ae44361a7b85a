"""Private. Chooses the next candidate. Pure ask and tell."""

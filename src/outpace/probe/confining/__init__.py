"""Private. Keeps a trial from changing the user's files or remote stores, and caps its memory."""

"""Private. The sandboxes that keep a trial from the user's files, keys and environment."""

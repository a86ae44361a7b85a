"""Private. An OpenAI-compatible server under load."""

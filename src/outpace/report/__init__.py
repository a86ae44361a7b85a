"""Private. Terminal, Markdown, JSON and HTML views of a run."""

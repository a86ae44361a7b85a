"""Language models and coding agents, behind one `Model`. None runs unless the user names it."""

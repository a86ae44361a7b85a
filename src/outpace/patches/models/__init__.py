"""Language models and coding agents, behind one `Model`. Nothing here runs unless the user names one."""

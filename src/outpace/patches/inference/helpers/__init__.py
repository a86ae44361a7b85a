"""Private. Code that the rewrites copy into the job's files. Outpace never imports it.

It runs in the job's interpreter, which may be as old as Python 3.9.
"""

"""Private. What every search does with a candidate.

The steps are gate, screen, audit, record, review and confirm.
"""

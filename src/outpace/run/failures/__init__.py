"""Private. Why a launch failed, and what to do about it."""

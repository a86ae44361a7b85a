"""Private. Measures where the time of an update goes, in a profiling run."""

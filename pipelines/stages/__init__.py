"""The tasks of a build, and the spill files through which they pass tokens."""

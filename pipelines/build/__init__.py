"""A build from end to end: its settings, inputs, work folder, order of stages and commit."""

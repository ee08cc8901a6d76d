"""The parts of publish.py: what is measured, how it is kept, and how it is shown."""

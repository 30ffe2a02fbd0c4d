"""Input checks, devices, context managers, atomic writes and progress bars."""

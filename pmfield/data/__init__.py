"""From the containers that users hold to typed records of what was observed."""

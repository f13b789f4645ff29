"""Gets machines for a gang and watches it. `launcher.py` is the loop, and `interface.py` what it drives."""

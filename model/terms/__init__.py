"""The terms that add up to a score. Each is declared once, in the language of `term.py`."""

"""Jobs with one planted cause of slowness each. record.py records them, and score.py compares the findings.

Each job was written with no sight of the rules, which have since been fitted to it. Only a new job is a blind test.
"""

"""Jobs with one planted cause of slowness each: a blind test of the diagnosis. record.py records them."""

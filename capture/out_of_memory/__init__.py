"""Leaving a file that explains it when a job dies because a GPU has run out of memory, in whichever step."""

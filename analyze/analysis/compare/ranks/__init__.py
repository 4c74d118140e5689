"""The ranks of one job.

Each trace is reduced on its own to a `Rank`. A `Job` puts those together: it matches their collectives, aligns their
clocks, and splits each rank's step into its *own* time and the time in which a collective *held* it. All ranks of a job
take equally long, so the one with most own time is the one that the others wait for, directly or through others.
"""

"""Runs over time.

1. `runs` keeps the little that is needed of each run, and puts the runs in order.
2. `series` gives each run one time, measured as a diff would, and says which runs cannot be judged.
3. `levels` splits any such series into levels, against the noise between its runs.
4. `shifts` has a diff explain each shift, `gate` judges the last run, and `report` puts it all together.
"""

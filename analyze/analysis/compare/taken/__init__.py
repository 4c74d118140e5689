"""What the user did between two traces, and what `whatif` predicts for that.

1. `habits` says how one job runs: its precision, its layout, what is compiled, and so on. `weights` has its model.
2. `actions` reads the differences between two jobs' habits as actions, and `fixes` adds the findings that went.
3. `likeness` says whether the two traces are of one model and the same work.
4. `outcome` asks for the prediction, and holds it against the new trace. `wording` puts that into the report.
"""

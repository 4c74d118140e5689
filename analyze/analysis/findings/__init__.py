"""The ranked list of what to fix.

A *cause* is declared with its rule, in any module of `causes/`. What the rule finds in a trace is a `Finding`: numbers,
a place, and the `Action` that fixes it. `advice` replays the actions, and `wording` makes text of those that it lists.
"""

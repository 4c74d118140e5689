"""The ranked list of what to fix.

A *cause* is declared with its rule, in any module of `causes/`. What the rule finds in a trace is a `Finding`: numbers,
a place, and the `Action` that fixes it. `advice` replays the actions, and `wording` makes text of those that it lists.

Rules run by precedence, and what one claims is kept from those after it. So causes come before their symptoms: warm-up
and other occasions, known causes in libraries, the host's work and waits, launches, kernels, communication, and last
whatever is still large.
"""

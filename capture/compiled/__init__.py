"""Modules for the kernels of compiled code, found without changing what is compiled.

While a graph compiles, `origins` reads which modules each node came from, `kernels` lists the calls of the generated
code with their origins, and `frames` notes how to reach those modules from the frame's variables. While a profiler
records, `runs` puts a range around each run of that code and sees which instances it serves. `hooks` ties all of this
to torch's compiler.
"""

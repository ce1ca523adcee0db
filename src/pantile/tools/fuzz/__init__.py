"""Random kernels, schedules and shapes, on which the interpreter, the simulator and a GPU must agree.

It is private: run it with `python -m pantile.testing.fuzzing`.
"""

"""A fitted model, prepared once for prediction on the CPU.

lowering.py says what each network does to a row, builder.py turns that into the steps of a native
program, and predictor.py runs a module one way or the other.
"""

"""A fitted model, prepared once for prediction on the CPU.

lowering.py says what each network does to a row, builder.py turns that into the steps of a native
program, and predictor.py keeps the program true to a module that its owner may change.
"""

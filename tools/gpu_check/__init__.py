"""All that one short turn on a GPU should show. docs/gpu.md has the steps and the files.

`__main__` has the order of the steps, `supervisor` starts and watches their workers, a `worker`
runs `cases`, and `report` keeps what they found.
"""

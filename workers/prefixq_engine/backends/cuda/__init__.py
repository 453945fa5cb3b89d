"""An NVIDIA GPU's kernels, in Triton.

Each is launched in a few fixed shapes, and is not specialised on any count of rows. So what the check at start-up has
compiled is all that ever runs.
"""

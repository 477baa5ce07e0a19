"""Our Triton kernels. Nothing imports these modules until one is chosen, so Triton may be absent.

Each function here has the arguments and results of the plain version in the folder above.
"""

"""Runs Triton kernels on the device, by translating their TTIR to StableHLO.

Many programs of a grid run at once, as lanes. Every value has a first dimension for the lanes, and
then those of its tile. A dimension along which a value is known not to vary has size 1.
"""

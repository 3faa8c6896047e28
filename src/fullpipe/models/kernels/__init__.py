"""Other packages' GPU kernels in a model's own code: Liger's patches, and those of linear attention and Mamba.

The probes and guards run a model on the CPU, where such a kernel cannot. So each gets its plain counterpart there, and
on a GPU too if it fails its trial.
"""

"""A pretend GPU: CPU tensors that say they are on "cuda:0", under CUDA's rules.

Ask for the `pretend` fixture, or for `gpu` to run on a real one as well. The CPU kernels do the
work. It has no streams and no memory limit, and cannot run torch.compile or several ranks.
"""

"""What the operating system says about the machine and this process.

psutil answers where it can. The rest comes from Linux's /proc and /sys, below a `root` that a test
may supply, and is None elsewhere. Direct reads and mappings are in native/store/files.cpp.
"""

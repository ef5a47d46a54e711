"""Decision processes, simulators, planning and policies, independent of kernels."""

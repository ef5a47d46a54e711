"""Readers of logs and finite MDPs from tables, .npz files, HDF5 files and Minari datasets."""

from pkjax._src.io.datasets import finite, transitions
from pkjax._src.logs.concatenation import concatenate

__all__ = ["concatenate", "finite", "transitions"]

"""Aliases for NumPy arrays by element type."""

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float32]
type DoubleArray = NDArray[np.float64]
type BoolArray = NDArray[np.bool_]
type IndexArray = NDArray[np.intp]
type Int16Array = NDArray[np.int16]
type ByteArray = NDArray[np.uint8]
type RgbImage = NDArray[np.uint8]  # (height, width, 3)

from pathlib import Path

import numpy as np


def read(settings, own):
    return np.array([int(digit) for digit in Path(settings.data).read_text().split()[1]])


def describe(settings, own):
    return {"digits": len(read(settings, own)), "base": own.base}


def read_input(settings, own, ensemble):
    return read(settings, own)

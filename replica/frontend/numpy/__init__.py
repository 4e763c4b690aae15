"""NumPy's functions on traced arrays, with a module for each family.

An implementation may call other NumPy functions, and is given any mixture of traced arrays and
constants. It never uses augmented assignment on an array, which would change the user's.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_family.name)

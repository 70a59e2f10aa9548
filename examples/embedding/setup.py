import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

import cynn

# For this package's own prange. cynn itself needs no flags.
OPENMP = ["-fopenmp"] if cynn.build_info()["openmp"] and sys.platform != "darwin" else []

flags = {"extra_compile_args": OPENMP, "extra_link_args": OPENMP}
modules = [Extension("*", ["*/*.pyx"], **flags)]
# Cython finds an installed cynn by itself; the path is for an editable install.
setup(ext_modules=cythonize(modules, include_path=[str(Path(cynn.__file__).parents[1])]))

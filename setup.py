"""Compile the extensions. Everything else about the package is in pyproject.toml.

Set CYNN_SANITIZE=1 for a build with bounds checks, AddressSanitizer and UBSan, and
CYNN_BUILD_ISAS to a comma-separated list to compile the kernels of those instruction sets only.
CYNN_REQUIRE_OPENMP=1 makes a compiler without OpenMP an error, as it is for the wheels.
CYNN_SYMBOLS=1 keeps the symbols that a profiler or a debugger needs.
"""

import multiprocessing
import os
import re
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from Cython.Compiler.AutoDocTransforms import EmbedSignature
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

SANITIZE = os.environ.get("CYNN_SANITIZE") == "1"
KEEPS_SYMBOLS = os.environ.get("CYNN_SYMBOLS") == "1"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if SANITIZE else []
GENERATED = "build/sanitize" if SANITIZE else "build/cython"
WORKER_COUNT = os.cpu_count() or 1

# These are about code that Cython generates.
QUIET = ["-Wno-array-bounds", "-Wno-unused-function", "-Wno-uninitialized"]

# Cython's support for memoryviews is compiled once, here, and not into every module.
SHARED_UTILITY = "cynn._cyutility"

ISA_FLAGS = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    ISA_FLAGS["avx2"] = ["-mavx2", "-mfma"]
    ISA_FLAGS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"]
if selected_isas := os.environ.get("CYNN_BUILD_ISAS"):
    ISA_FLAGS = {isa: ISA_FLAGS[isa] for isa in selected_isas.split(",")}

# For the kernels, if the compiler accepts them.
GCC_FLAGS = [
    # Accumulators stay in registers only if every loop over them is unrolled, and is not a memset.
    "--param=max-completely-peeled-insns=4000",
    "--param=max-peel-branches=400",
    "-fno-tree-loop-distribute-patterns",
    # A loop's copy for stride 1 increments every row pointer, and is slower than the original.
    "-fno-version-loops-for-strides",
    "-fno-unswitch-loops",  # a tenth of the code, and no faster
]

# These keep the installed package small, if the toolchain accepts them. RELRO would pad each module
# to a page, and protect none of Cython's vtables or type objects.
STRIP_FLAGS = (
    ["-fno-asynchronous-unwind-tables", "-fno-plt"],
    ["-s", "-Wl,-z,noseparate-code,-z,norelro,--build-id=none"],
)
# Outside the kernels: otherwise cold code inlines reference counting and Cython's fast paths.
COMPACT_MACROS = [
    ("always_inline", "unused"),
    ("CYTHON_COMPRESS_STRINGS", "1"),  # zlib
    ("CYTHON_FAST_THREAD_STATE", "0"),
    ("CYTHON_UNPACK_METHODS", "0"),
    ("CYTHON_USE_PYLONG_INTERNALS", "0"),
    ("CYTHON_USE_PYLIST_INTERNALS", "0"),
    ("CYTHON_USE_UNICODE_INTERNALS", "0"),
]
# Most `def` functions run only while a network is built or planned. These run for every batch.
PER_BATCH_FUNCTIONS = (
    "predict|process|step|_step|forward|backward|run_forward|run_backward|_read_inputs|clear_grad|"
    "update|_update_network|gradient|compute|_compute_sum|run_batch|_run_batches"
)
# For `cdef` functions it is the reverse. These are the large ones that do not.
PLANNING_FUNCTIONS = (
    r"open_\w+|create_\w+|configure|fill_call|get_requirements|grow_entry|list_functions|"
    "flatten_tensors|read_structure|retain_data|raise_error"
)

# Compile and link flags to try in turn: GCC and LLVM's Clang, then Apple's with libomp.
OPENMP_FLAGS = [(["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])]


def format_arguments(self, args, npoargs=0, npargs=0, *rest, hide_self=False):
    """Cython 3.3 counts the hidden `self`, so a constructor's `*` is one position late."""
    return CYTHON_FORMAT_ARGUMENTS(self, args[hide_self:], npoargs, npargs - hide_self, *rest)


CYTHON_FORMAT_ARGUMENTS, EmbedSignature._fmt_arglist = EmbedSignature._fmt_arglist, format_arguments


def create_extension(name, source, flags=(), macros=()):
    debug = ["-g1", "-DCYNN_SANITIZE"] if SANITIZE else ["-g0"]
    return Extension(
        name,
        [str(source)],
        include_dirs=[".", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_22_API_VERSION"), *macros],
        extra_compile_args=["-O2", "-fno-math-errno", *QUIET, *debug, *SANITIZERS, *flags],
        extra_link_args=list(SANITIZERS),
        depends=[str(header) for header in Path("cynn").rglob("*.h")],
    )


def list_extensions():
    # The kernels take longest, so they start first.
    for isa, isa_flags in ISA_FLAGS.items():
        for bits in ("32", "64"):
            yield create_extension(
                f"cynn.kernels.variants.{isa}_{bits}",
                f"cynn/kernels/variants/{isa}_{bits}.pyx",
                [
                    "-O2" if SANITIZE else "-O3",
                    "-ffp-contract=fast",
                    "-fno-wrapv",
                    *isa_flags,
                ],
                [("REAL_BITS", bits)],
            )
    yield create_extension(SHARED_UTILITY, "cynn/_cyutility.c", macros=COMPACT_MACROS)
    for source in sorted(Path("cynn").rglob("*.pyx")):
        if source.parent.name != "variants":
            name = ".".join(source.with_suffix("").parts)
            yield create_extension(name, source, macros=COMPACT_MACROS)


def optimize_for_size(source):
    """Mark the rarely called functions in generated C as cold, so they are a quarter smaller."""
    wrappers = "pw|pf|gb|getprop|setprop|convert|tp_new|tp_dealloc|tp_clear|memoryview|array"
    names = (
        rf"__pyx_(?:{wrappers})_(?!\w*[\d_](?:{PER_BATCH_FUNCTIONS})\()\w*\(",
        rf"__pyx_f_\w*_(?:{PLANNING_FUNCTIONS})\(",
        "__Pyx_AddTraceback",
    )
    pattern = rf"^static (?=(?:struct )?\w+ \*?(?:{'|'.join(names)}))"
    text = Path(source).read_text()
    if (marked := re.sub(pattern, "static __attribute__((cold)) ", text, flags=re.M)) != text:
        Path(source).write_text(marked)


class BuildWithProbedFlags(build_ext):
    def accepts_flags(self, compile_flags, link_flags, program="int main(void) { return 0; }"):
        with tempfile.TemporaryDirectory() as directory:
            source = Path(directory, "probe.c")
            source.write_text(program)
            try:
                objects = self.compiler.compile(
                    [str(source)], directory, extra_postargs=compile_flags
                )
                self.compiler.link_executable(
                    objects, "probe", directory, extra_postargs=link_flags
                )
            except (CompileError, LinkError):
                return False
        return True

    def build_extensions(self):
        probe = "#include <omp.h>\nint main(void) { return !omp_get_max_threads(); }"
        flags = next((pair for pair in OPENMP_FLAGS if self.accepts_flags(*pair, probe)), None)
        if flags is None and os.environ.get("CYNN_REQUIRE_OPENMP") == "1":
            raise CompileError("CYNN_REQUIRE_OPENMP is set, but this compiler has no OpenMP")
        if flags is None:
            print("cynn: this compiler has no OpenMP; building for one thread", file=sys.stderr)
        has_gcc_flags = self.accepts_flags(["-Werror", *GCC_FLAGS], [])
        strips = not (SANITIZE or KEEPS_SYMBOLS) and self.accepts_flags(*STRIP_FLAGS)
        for module in self.extensions:
            optimize_for_size(module.sources[0])
            for compile_flags, link_flags in filter(None, [flags, strips and STRIP_FLAGS]):
                module.extra_compile_args = module.extra_compile_args + compile_flags
                module.extra_link_args = module.extra_link_args + link_flags
            if has_gcc_flags and ".variants." in module.name:
                module.extra_compile_args = module.extra_compile_args + GCC_FLAGS
        self.parallel = self.parallel or WORKER_COUNT
        super().build_extensions()


if __name__ == "__main__":
    # Under pip, only forked workers of cythonize inherit `format_arguments`.
    multiprocessing.set_start_method("fork", force=True)
    setup(
        cmdclass={"build_ext": BuildWithProbedFlags},
        ext_modules=cythonize(
            list(list_extensions()),
            build_dir=GENERATED,
            nthreads=WORKER_COUNT,
            shared_utility_qualified_name=SHARED_UTILITY,
            compiler_directives={
                "language_level": 3,
                "boundscheck": SANITIZE,
                "wraparound": False,
                "initializedcheck": False,
                "cdivision": True,
                "annotation_typing": False,
                "auto_pickle": False,
                "embedsignature": True,
                "freethreading_compatible": True,
            },
        ),
    )

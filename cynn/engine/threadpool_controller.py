"""Let threadpoolctl lower the limit from `set_num_threads`.

OpenMP's own limit is not enough: if PyTorch has already set it to 1, then
``threadpool_limits(1)`` leaves no change to observe.
"""

import functools
import os

from cynn.engine import threads


@functools.cache
def register_controller() -> None:
    """Register cynn with threadpoolctl, an optional package, if it is installed."""
    try:
        import threadpoolctl
    except ImportError:
        return

    class CynnController(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = "openmp"
        internal_api = "cynn"
        filename_prefixes = (os.path.basename(threads.__file__).lower(),)
        check_symbols = ("cynn_threadpoolctl_marker",)

        def get_num_threads(self) -> int:
            return threads.get_local_limit()

        def set_num_threads(self, num_threads: int) -> None:
            threads.set_local_limit(num_threads)

        def get_version(self) -> None:
            return None

    threadpoolctl.register(CynnController)

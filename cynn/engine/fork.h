/* Detect an OpenMP runtime that was inherited through fork() before cynn was imported. */
#if defined(__linux__) && defined(_OPENMP)
#include <dlfcn.h>
#include <link.h>
#include <omp.h>
#include <stdio.h>
#include <string.h>

enum { CYNN_FORKED_WITHOUT_EXEC = 0x40 }; /* the kernel's PF_FORKNOEXEC */
enum { CYNN_PACKAGE_LOADED_FIRST = 1, CYNN_OPENMP_LOADED_FIRST };

static int cynn_is_forked_child(void) {
    char line[512] = "";
    unsigned flags = 0;
    FILE *file = fopen("/proc/self/stat", "r");
    if (!file) return 0;
    size_t length = fread(line, 1, sizeof line - 1, file);
    fclose(file);
    const char *name_end = length ? strrchr(line, ')') : NULL;
    if (name_end) sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags);
    return (flags & CYNN_FORKED_WITHOUT_EXEC) != 0;
}

static int cynn_match_library(struct dl_phdr_info *library, size_t size, void *data) {
    const char **paths = data; /* the package directory and the OpenMP runtime */
    if (strstr(library->dlpi_name, paths[0])) return CYNN_PACKAGE_LOADED_FIRST;
    return strcmp(library->dlpi_name, paths[1]) ? 0 : CYNN_OPENMP_LOADED_FIRST;
}

/* dl_iterate_phdr visits libraries in load order, until the callback returns nonzero. */
static int cynn_may_have_inherited_openmp(const char *package_directory) {
    Dl_info openmp;
    if (!cynn_is_forked_child() || !dladdr((void *)omp_get_max_threads, &openmp)) return 0;
    const char *paths[] = {package_directory, openmp.dli_fname};
    return dl_iterate_phdr(cynn_match_library, paths) == CYNN_OPENMP_LOADED_FIRST;
}
#else
#define cynn_may_have_inherited_openmp(package_directory) 0
#endif
